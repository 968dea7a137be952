"""A run that is stopped, killed, moved or lengthened is still the same run."""

import json
import os
import resource
import shutil
import signal
import sys
from pathlib import Path

import psutil
import pytest
from helpers import (
    ROOT,
    all_gone,
    assert_same_run,
    lines,
    metric,
    refused,
    run,
    started,
    stored,
    token_shards,
    toy,
    wait_until,
)

HARD = ["--accumulate-grad-batches", 2, "--validate-every-n-steps", 5, "--ema-decay", 0.9, "--clip-gradient-norm", 0.5]


def test_kills_at_random_moments_change_no_bit():
    done = run(ROOT / "scripts/benchmarks/kill_test.py", "--kills", 3, program=[sys.executable])
    assert "3 kills" in done.out and "bit-identical" in done.out


def test_each_signal_saves_and_the_run_goes_on_with_other_workers(data, notes):
    words = toy(data, *HARD, model="--norm", steps=24)
    stops = [
        (signal.SIGTERM, "steps", 2, {"TOY_SLEEP": "0.2"}),
        (signal.SIGUSR1, "validation", 1, {"TOY_VALIDATION_SLEEP": "2"}),
        (signal.SIGINT, "steps", 3, {"TOY_SLEEP": "0.2"}),
    ]
    for workers, (number, note, count, env) in enumerate(stops):
        (notes / note).unlink(missing_ok=True)
        with started([*words, "--workers", 2 - workers], env) as job:
            wait_until(lambda note=note, count=count: len(lines(notes / note)) >= count)
            family = psutil.Process(job.pid).children(recursive=True)
            os.killpg(job.pid, number)
            assert job.wait(30) == 128 + number
        assert stored("checkpoints/run")["global_step"] == int(lines(notes / "steps")[-1]) and all_gone(family)
        assert (
            "Traceback" not in Path("job.log").read_text()
            and f"Stopped by {number.name}" in Path("job.log").read_text()
        )
        assert note != "validation" or len(lines(notes / note)) < 3  # it did not wait for the validation to end
    shutil.move("checkpoints", "moved")
    data.rename("moved data")
    assert (
        0
        < run(
            *toy("moved data", *HARD, "--checkpoint-dir", "moved", model="--norm", steps=24), env={"TOY_SPAWN": "1"}
        ).json["resumed_from_step"]
        < 24
    )
    run(*toy("moved data", *HARD, model="--norm", steps=24))
    assert_same_run("moved/run", "checkpoints/run")
    assert metric("moved/run", "val_loss_ema") == metric("checkpoints/run", "val_loss_ema")


def test_the_same_command_is_the_same_run_and_a_changed_one_says_what_differs(data):
    first = run(*toy(data, name=None)).json
    before = Path(first["run"], "metrics.jsonl").read_bytes()
    again = run(*toy(token_shards("a copy"), "--workers", 0, "--log-every-n-steps", 3, name=None))
    assert (
        again.json == first | {"resumed_from_step": 12} and Path(first["run"], "metrics.jsonl").read_bytes() == before
    )
    changed = run(*toy(data, "--seed", 1, name=None))
    assert (
        changed.json["run"] != first["run"]
        and changed.json["val_loss"] != first["val_loss"]
        and "--seed was 0, now 1" in changed.err
    )
    repeated = run("--config", Path(first["run"], "config.json"), "--checkpoint-dir", "elsewhere", "--json").json
    assert Path(repeated["run"]).name == Path(first["run"]).name
    assert_same_run(repeated["run"], first["run"])


def test_a_time_limit_gives_a_run_that_anneals_and_that_its_config_repeats(data):
    words = toy(data, "--max-minutes", 0.25, "--validate-every-n-steps", 40, "--workers", 0, name=None)
    first = run(*words, env={"TOY_SLEEP": "0.1"})
    folder, steps = first.json["run"], first.json["steps"]
    rates, config = metric(folder, "lr-AdamW/default"), json.loads(Path(folder, "config.json").read_text())
    assert "--max-minutes is used in place of --max-steps" in first.err and config["settings"]["max_steps"] == steps
    assert (
        rates[steps] == pytest.approx(0.01 / 25 / 25) and stored(folder)["history"]["validations"][-1]["step"] == steps
    )
    assert run(*words).json == first.json | {"resumed_from_step": steps}
    repeated = run("--config", folder, "--checkpoint-dir", "elsewhere", "--json").json
    assert_same_run(repeated["run"], folder)
    assert (
        run("--config", folder, "--resume-from", folder, "--max-steps", steps + 1, "--json").json["steps"] == steps + 1
    )
    assert "leaves no time for 10 steps" in refused(*toy(data, "--max-minutes", 0.01))


def test_a_run_is_lengthened_but_not_made_another(data):
    run(*toy(data, "--keep-every-n-steps", 4, "--keep-from-step", 6))
    assert sorted(path.name for path in Path("checkpoints/run").glob("step-*")) == ["step-10.ckpt", "step-6.ckpt"]
    first = metric("checkpoints/run", "train_loss")
    branch = run(*toy(data, "--resume-from", "checkpoints/run/step-6.ckpt", name=None)).json
    assert branch["resumed_from_step"] == 6 and branch["run"].endswith("-from-6")
    assert_same_run(branch["run"], "checkpoints/run")
    message = refused(
        *toy(token_shards("other", [50]), "--seed", 1, "--batch-size", 4, "--optimizer", "sgd", model="--width 8")
    )
    assert all(part in message for part in ("--seed", "the data", "batch", "--optimizer", "--width", "--load-from"))
    longer = run(*toy(data, "--resume-from", "checkpoints/run", "--lr0", 0.02, steps=30, name=None))
    assert (longer.json["run"], longer.json["resumed_from_step"]) == (
        "checkpoints/run",
        12,
    ) and "rate goes from" in longer.err
    losses, rates = metric("checkpoints/run", "train_loss"), metric("checkpoints/run", "lr-AdamW/default")
    assert list(losses) == list(range(1, 31)) and first.items() <= losses.items() and rates[13] > 100 * rates[12]


def test_checkpoints_are_ranked_by_any_metric_and_a_damaged_one_is_passed_over(data):
    words = toy(
        data,
        "--validate-every-n-steps",
        2,
        "--monitored-metric",
        "metrics/accuracy",
        "--keep-best",
        2,
        "--keep-last",
        3,
    )
    run(*words)
    folder, accuracy = Path("checkpoints/run"), metric("checkpoints/run", "metrics/accuracy")
    best = sorted(accuracy, key=lambda step: -accuracy[step])[:2]
    assert sorted(int(path.name.split("-")[2]) for path in folder.glob("toy-*.ckpt")) == sorted(best)
    assert stored(folder, "best.ckpt")["global_step"] == best[0]
    assert sorted(path.name for path in folder.glob("recent-*")) == [
        "recent-10.ckpt",
        "recent-12.ckpt",
        "recent-8.ckpt",
    ]
    shutil.copytree(folder, "whole")
    os.truncate(folder / "last.ckpt", 5000)  # and with it its other names
    assert run(*words).json["resumed_from_step"] == 10
    assert_same_run(folder, "whole")
    for path in folder.glob("*.ckpt"):
        os.truncate(path, 100)
    assert "no checkpoint in checkpoints/run is whole" in refused(*words)


def test_a_full_disk_leaves_the_last_checkpoint_whole(data):
    run(*toy(data, model="--ballast 500000", steps=3))
    words, before = toy(data, model="--ballast 500000", steps=6), Path("checkpoints/run/last.ckpt").read_bytes()
    one_save = ["--max-steps", 400, "--keep-from-step", 4, "--keep-every-n-steps", 1000]  # it is in the background
    full = {"preexec_fn": lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (10**6, 10**6))}
    message = refused(*words, *one_save, code=1, env={"TOY_SLEEP": "0.1"}, **full)
    assert 4 <= max(metric("checkpoints/run", "train_loss")) < 400
    assert "last.ckpt cannot be written" in message and Path("checkpoints/run/last.ckpt").read_bytes() == before
    assert not list(Path("checkpoints/run").glob(".*partial")) and run(*words).json["resumed_from_step"] == 3


def test_a_second_job_is_refused_and_a_dead_worker_ends_the_first(data, notes):
    with started(toy(data, steps=5000), {"TOY_SLEEP": "0.1"}) as job:
        wait_until(lambda: lines(notes / "steps"))
        assert "being trained by another job" in refused(*toy(data, steps=5000))
        family = psutil.Process(job.pid).children(recursive=True)
        family[0].kill()
        assert job.wait(60) == 1
    log = Path("job.log").read_text()
    assert "error: a loader worker died" in log and "Traceback" not in log and all_gone(family)


def test_a_worker_that_is_stuck_in_a_read_does_not_outlive_its_job(data):
    Path("stalls.list").write_text("pipe:echo $PPID > worker; sleep 20\n")
    with started(toy(f"stalls.list --allow-pipe --validation {data}", "--workers", 1)) as job:
        wait_until(lambda: lines("worker"))
        worker = psutil.Process(int(lines("worker")[0]))
        job.kill()
        wait_until(lambda: all_gone([worker]), 10)
    assert worker.pid != job.pid


def test_a_job_that_has_lost_its_lease_stops_writing(data, notes, monkeypatch):
    monkeypatch.setenv("WHISPER_TRAIN_LEASE_SECONDS", "1")
    with started(toy(data, steps=5000), {"TOY_SLEEP": "0.1"}) as job:
        wait_until(lambda: lines(notes / "steps"))
        wait_until(
            lambda: (
                Path("checkpoints/run/.lease").write_text(json.dumps({"token": "successor"})) and job.poll() is not None
            )
        )
    assert job.returncode == 1 and "another job has taken over" in Path("job.log").read_text()


@pytest.mark.parametrize("steps", [1, 10])
def test_the_shortest_runs_validate_and_save(data, steps):
    assert run(*toy(data, "--warmup-steps", 1, steps=steps)).json["steps"] == steps
    assert (
        list(metric("checkpoints/run", "val_loss")) == [steps]
        and stored("checkpoints/run", "best.ckpt")["global_step"] == steps
    )


def test_last_is_saved_on_the_timer(data, notes):
    soon = (
        "import sys, whisper_train.train.supervisor as s, whisper_train.cli.main as m; s.SAVE_EVERY_SECONDS = "
        "0.3; m.main(sys.argv[1:])"
    )
    with started(
        toy(data, "--validate-every-n-steps", 5000, steps=5000), {"TOY_SLEEP": "0.1"}, [sys.executable, "-c", soon]
    ):
        wait_until(Path("checkpoints/run/last.ckpt").exists)
    assert 0 < stored("checkpoints/run")["global_step"] < 10
