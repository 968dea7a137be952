"""Real gloo processes: started by Lightning, by torchrun on two nodes, and as SLURM would."""

import os
import signal
import sys
from pathlib import Path

import psutil
import pytest
import torch
from helpers import (
    TASKS,
    all_gone,
    assert_same_run,
    free_port,
    lines,
    metric,
    on_nodes,
    refused,
    run,
    started,
    stored,
    token_members,
    token_shards,
    toy,
    wait_until,
    write_tar,
)

# 97 samples in steps of 8: the last step of an epoch has one sample, so one rank runs a dummy.
FLAGS = ["--validate-every-n-steps", 7, "--clip-gradient-norm", 0.5, "--ema-decay", 0.9]
STEPS = 20


@pytest.fixture
def data():
    return token_shards("data", [40, 3, 54], validation=17)


def exact(data, *flags, name):
    return toy(data, *FLAGS, *flags, model="--dropout 0", steps=STEPS, name=name)


def assert_agree(one, other):
    for key in (
        "train_loss",
        "losses/size",
        "val_loss",
        "val_loss_ema",
        "metrics/accuracy",
        "grad_norm",
        "perf/audio_seconds_per_second",
    ):
        ours, theirs = (metric(f"checkpoints/{name}", key) for name in (one, other))
        assert list(ours) == list(theirs) and (key.startswith("perf") or ours == pytest.approx(theirs, abs=1e-4))


def samples_by_call(notes, offset=0):
    """What the ranks' forward passes were given. A dummy repeats a sample, so it shows as one more in its step."""
    given = {}
    for call, *keys in map(str.split, lines(notes / "train")):
        given.setdefault(int(call) + offset, set()).update(keys)
    (notes / "train").unlink()
    return given


def stop_after(words, notes, steps, **options):
    (notes / "steps").unlink(missing_ok=True)
    with started(words, {"TOY_SLEEP": "0.2"}, **options) as job:
        wait_until(lambda: len(set(lines(notes / "steps"))) >= steps)
        os.killpg(job.pid, signal.SIGTERM)
        assert job.wait(30) == 143, Path("job.log").read_text()
    assert "Traceback" not in Path("job.log").read_text()


def test_one_process_two_and_a_run_that_switches_see_the_same_samples_and_agree(data, notes):
    run(*exact(data, name="one"))
    alone = samples_by_call(notes)
    assert "4 on each device" in run(*exact(data, "--devices", 2, name="two")).err
    together = samples_by_call(notes)
    switching = {}
    for flags in (["--devices", 2], ["--devices", 2, "--strategy", "fsdp"]):
        done = len(switching)
        stop_after(exact(data, *flags, name="switch"), notes, 3)
        switching |= samples_by_call(notes, done)
    assert run(*exact(data, name="switch")).json["resumed_from_step"] == len(switching) < STEPS
    switching |= samples_by_call(notes, len(switching))
    for given in (together, switching):
        assert list(given) == list(alone) and all(
            given[step] == keys or (len(keys) == 1 and keys < given[step]) for step, keys in alone.items()
        )
    assert_agree("one", "two")
    assert_agree("one", "switch")


def test_fsdp_accumulation_and_recomputed_activations_change_nothing(data):
    run(*exact(data, name="plain"))
    run(
        *exact(
            data,
            "--devices",
            2,
            "--strategy",
            "fsdp",
            "--activation-checkpointing",
            "--batch-size",
            4,
            "--accumulate-grad-batches",
            2,
            name="sharded",
        )
    )
    assert_agree("plain", "sharded")
    torch.testing.assert_close(
        stored("checkpoints/sharded")["state_dict"], stored("checkpoints/plain")["state_dict"], atol=1e-4, rtol=0
    )
    assert Path("checkpoints/sharded/samples/step-000020-weights.png").exists()


def test_a_sharded_run_with_deferred_weights_resumes_exactly_and_exports_with_or_without_a_shared_disk(data, notes):
    def words(name):
        return toy(data, *FLAGS, "--strategy", "fsdp", "--workers", 0, model="--width 256", steps=8, name=name)

    assert "cannot be deferred" not in run(*words("unbroken"), "--devices", 2).err
    stop_after([*words("run"), "--devices", 2], notes, 2)
    Path("checkpoints/run/.parts.0123abcd.partial").mkdir()  # as a kill during a save leaves it
    assert 0 < run(*words("run"), "--devices", 2).json["resumed_from_step"] < 8
    assert_same_run("checkpoints/run", "checkpoints/unbroken")
    assert not list(Path("checkpoints/run").glob(".parts*"))
    env = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    hidden = {"TOY_OWN_DISK": "1"}
    on_nodes(
        [([*words("apart"), "--num-nodes", 2], env | {"NODE_RANK": str(at)} | (hidden if at else {})) for at in (0, 1)]
    )
    assert_same_run("checkpoints/apart", "checkpoints/unbroken")
    run("export", "checkpoints/run", "shipped")
    loss = run("evaluate", "shipped", "--input-dir", data, "--json").json["loss"]
    assert loss == pytest.approx(min(metric("checkpoints/run", "val_loss").values()), abs=1e-4)


def test_three_ranks_resume_bit_for_bit(data, notes):
    flags = ["--devices", 3, "--accumulate-grad-batches", 2, "--workers", 0]
    assert "each device gets only 2.7 samples" in run(*toy(data, *flags, name="unbroken")).err
    stop_after(toy(data, *flags), notes, 2)
    assert 0 < run(*toy(data, *flags)).json["resumed_from_step"] < 12
    assert_same_run("checkpoints/run", "checkpoints/unbroken")


def test_two_ranks_agree_on_what_fits_a_time_limit_and_a_resume_keeps_it(data, notes):
    words = exact(data, "--max-minutes", 2, "--validate-every-n-steps", 100, "--workers", 0, name="timed")
    stop_after([*words, "--devices", 2], notes, 13)
    length = stored("checkpoints/timed")["length"]
    assert run(*words).json["steps"] == length["plans"][-1][1] and stored("checkpoints/timed")["length"] == length
    run("--config", "checkpoints/timed", "--run-name", "repeated")
    timed, repeated = (metric(f"checkpoints/{name}", "lr-AdamW/default") for name in ("timed", "repeated"))
    assert timed == repeated
    timed, repeated = (list(metric(f"checkpoints/{name}", "train_loss").values()) for name in ("timed", "repeated"))
    assert timed[:20] == pytest.approx(repeated[:20], abs=1e-4)


def test_two_torchrun_nodes_and_two_slurm_tasks_agree_with_one_process(data):
    run(*exact(data, name="one"))
    for _ in range(2):  # the second time the run is finished, and every rank must hear that
        launcher = [
            sys.executable,
            "-m",
            "torch.distributed.run",
            "--nnodes=2",
            "--nproc-per-node=1",
            "--master-addr=127.0.0.1",
            f"--master-port={free_port()}",
        ]
        on_nodes(
            [
                (exact(data, name="torchrun"), None, [*launcher, f"--node-rank={node}", "-m", "whisper_train"])
                for node in (0, 1)
            ]
        )
    assert "nothing is left to do" in Path("node0.log").read_text()
    assert_agree("one", "torchrun")
    slurm = {
        "SLURM_NTASKS": "2",
        "SLURM_NNODES": "2",
        "SLURM_NTASKS_PER_NODE": "1",
        "SLURM_LOCALID": "0",
        "SLURM_JOB_NAME": "train",
        "SLURM_JOB_ID": "1",
        "SLURM_STEP_ID": "0",
    }
    slurm |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    on_nodes([(exact(data, name="slurm"), slurm | {"SLURM_PROCID": node, "SLURM_NODEID": node}) for node in "01"])
    assert "on 2 nodes" in Path("node0.log").read_text() and Path("node1.log").read_text() == ""
    assert_agree("one", "slurm")


@pytest.mark.parametrize("victim", ["first", "second"])
def test_killing_one_rank_ends_the_job_and_leaves_nothing(data, notes, victim):
    with started(toy(data, "--devices", 2, "--wandb", "offline", steps=5000), {"TOY_SLEEP": "0.05"}) as job:
        wait_until(lambda: len(lines(notes / "steps")) > 4)
        family = psutil.Process(job.pid).children(recursive=True)
        ranks = {int(line.split()[1]) for line in lines(notes / "setup")}
        os.kill(job.pid if victim == "first" else (ranks - {job.pid}).pop(), signal.SIGKILL)
        assert job.wait(60) != 0
        wait_until(lambda: all_gone(family), 60)
    assert len(family) >= 3 and "Traceback" not in Path("job.log").read_text()


def test_a_nan_on_one_rank_is_skipped_by_all_and_nothing_is_pickled_between_logs(data, notes):
    env, flags = {"TOY_NAN": "k5"}, ["--log-every-n-steps", 5]
    run(*exact(data, *flags, name="one"), env=env)
    done = run(*exact(data, *flags, "--devices", 2, name="two"), env=env | {"TOY_COLLECTIVES": "1"})
    skipped = [step for step, loss in metric("checkpoints/two", "train_loss").items() if loss is None]
    assert (
        skipped
        and metric("checkpoints/two", "skipped_steps")[STEPS] == len(skipped)
        and f"step {skipped[0]} is skipped" in done.err
    )
    assert any("k5" in line.split() for line in lines("checkpoints/two/train.log"))
    assert metric("checkpoints/two", "val_loss") == pytest.approx(metric("checkpoints/one", "val_loss"), abs=1e-4)
    assert lines(notes / "rank-0") == lines(notes / "rank-1")
    taken = [step for step in range(1, STEPS + 1) if step not in skipped]
    after = dict(zip(taken, (notes / "rank-0").read_text().split("step\n")[1:], strict=True))
    quiet = [step for step in taken if step > 1 and step % 5 and step % 7 and step + 1 in taken]
    assert len(quiet) > 8 and {after[step] for step in quiet} == {"all_gather\n"}


def test_running_out_of_memory_on_one_rank_stops_all(data):
    done = run(*exact(data, "--devices", 2, name="two"), env={"TOY_OOM": "k5"}, code=1)
    assert "memory ran out" in done.err and "--batch-size 4 --accumulate-grad-batches 2" in done.err


def test_one_ranks_damaged_shard_is_said_once(data):
    write_tar(data / "train-9.tar", token_members([200])).write_bytes(b"cut")
    assert "train-9.tar is cut short" in refused(*toy(data, "--devices", 2, "--loader", "stream"))


def test_a_whisperspeech_task_is_rebatched_to_each_ranks_share():
    folder = token_shards("shards", [60, 40], validation=0)
    done = run(
        "--task",
        f"{TASKS / 'legacy.py'} micro",
        "--input-dir",
        folder,
        "--devices",
        2,
        "--batch-size",
        10,
        "--epochs",
        1,
        "--wandb",
        "disabled",
        "--json",
    )
    assert done.json["steps"] == 10 and done.err.count("batch of 5") == 20


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@pytest.mark.parametrize("precision", ["auto", "16-mixed"])
def test_a_gpu_trains_and_resumes(data, precision):
    run(*toy(data, "--precision", precision, "--devices", 1, "--keep-every-n-steps", 10, steps=20))
    branch = ["--precision", precision, "--devices", 1, "--resume-from", "checkpoints/run/step-10.ckpt"]
    ends = run(*toy(data, *branch, steps=20, name="branch")).json["val_loss"], metric("checkpoints/run", "val_loss")[20]
    assert ends[0] == pytest.approx(ends[1], rel=1e-2)  # so the snapshot in pinned memory was whole
    done = run(*toy(data, "--precision", precision, "--devices", 1, steps=60))
    losses = metric("checkpoints/run", "val_loss")
    assert done.json["resumed_from_step"] == 20 and losses[60] < losses[20] and "CPU" not in done.err
    assert precision == "auto" or stored("checkpoints/run")["scaler"]["scale"] > 1


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_two_gpus_agree_with_one(data, strategy):
    for name, flags in (("one", ["--devices", 1]), ("two", ["--devices", 2, "--strategy", strategy])):
        run(*exact(data, "--precision", "32-true", *flags, name=name), env={"NVIDIA_TF32_OVERRIDE": "0"})
    assert_agree("one", "two")
