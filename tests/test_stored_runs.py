"""What a release left unfinished is found again and carried on: a run of each task, a dataset and a sweep.

scripts/dev/store_runs.py wrote tests/promised/runs-*, where expected.json says what the release made of them.
"""

import json
import lzma
import shlex
from pathlib import Path

import pytest
from helpers import ROOT, metric, run

PROMISED = ROOT / "tests/promised"
EXPECTED = {path.parent.name: json.loads(path.read_text()) for path in sorted(PROMISED.glob("runs-*/expected.json"))}
RUNS = [(version, task) for version, expected in EXPECTED.items() for task in expected["runs"]]
NEW_DEFAULTS = {"ctc", "whisper", "s2a", "t2s"}
TOLERANCE = 2e-4  # other processors round differently


def unpack(version, *folders):
    """Copy the stored data and the named folders into the test's own."""
    for folder in ("tokens", "frames", "tiny-whisper", *folders):
        for file in filter(Path.is_file, (PROMISED / version / folder).rglob("*")):
            contents, copy = file.read_bytes(), file.relative_to(PROMISED / version)
            if file.suffix == ".xz":
                contents, copy = lzma.decompress(contents), copy.with_suffix("")
            copy.parent.mkdir(parents=True, exist_ok=True)
            copy.write_bytes(contents)


@pytest.mark.parametrize(("version", "task"), RUNS)
def test_a_stored_run_is_evaluated_listed_and_resumed_by_its_own_command(version, task):
    expected = EXPECTED[version]["runs"][task]
    folder = f"checkpoints/{expected['name']}"
    unpack(version, folder)
    assert run("evaluate", folder, "--json").json["loss"] == pytest.approx(expected["loss"], rel=TOLERANCE)
    assert run("batch", folder, "--steps", f"1-{len(expected['train_loss'])}", "--json").json == expected["batches"]

    done = run(*shlex.split(expected["command"]), "--json")
    assert (done.json["run"], done.json["resumed_from_step"]) == (folder, expected["step"])
    assert "schedule is rebuilt" not in done.text
    for key in ("train_loss", "val_loss"):
        losses = {int(step): loss for step, loss in expected[key].items()}
        assert metric(folder, key) == pytest.approx(losses, rel=TOLERANCE)


@pytest.mark.parametrize(("version", "task"), RUNS)
def test_a_new_run_gets_the_name_that_the_release_gave_it(version, task):
    """If the task's defaults have changed, the command is the stored run's config, which holds the old ones."""
    expected = EXPECTED[version]["runs"][task]
    config = ["--config", PROMISED / version / "checkpoints" / expected["name"] / "config.json"]
    unpack(version)
    result = run(*config if task in NEW_DEFAULTS else shlex.split(expected["command"]), "--json").json
    assert (result["run"], result["resumed_from_step"]) == (f"checkpoints/{expected['name']}", 0)


@pytest.mark.parametrize("version", EXPECTED)
def test_a_planned_dataset_is_finished_by_its_own_command(version):
    expected = EXPECTED[version]["prepare"]
    unpack(version, "corpus", "unfinished")
    for file in Path("unfinished").rglob("*.json*"):
        file.write_text(file.read_text().replace("{folder}", json.dumps(str(Path.cwd()))[1:-1]))
    codes = Path("unfinished/models/stoks.safetensors")
    fitted_at = codes.stat().st_mtime_ns
    run(*shlex.split(expected["command"]))
    assert codes.stat().st_mtime_ns == fitted_at, "the stored plan was made anew"
    assert run("show", "unfinished", "--json").json == expected["samples"]


@pytest.mark.parametrize("version", EXPECTED)
def test_an_interrupted_sweep_is_finished_by_its_own_command(version):
    expected = EXPECTED[version]["sweep"]
    unpack(version, expected["folder"])
    result = run(*shlex.split(expected["command"]), "--json").json
    assert result["folder"] == expected["folder"]
    assert result["trials"] == [
        trial | {"val_loss": pytest.approx(trial["val_loss"], rel=TOLERANCE)} for trial in expected["trials"]
    ]
    assert [path.name for path in Path(result["folder"]).glob("trial-*.log")] == ["trial-1.log"]
