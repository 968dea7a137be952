"""Programs keep working, and what was stored keeps opening. Nothing in tests/promised/ is ever changed or removed."""

import inspect
import json
import re
import shutil
import sys
from pathlib import Path

import pytest
import torch
from helpers import ROOT, metric, refused, run

from whisper_train import api

PROMISED = ROOT / "tests/promised"
STORED = sorted(path.name for path in PROMISED.glob("stored-*"))


def python_names():
    def arguments(name, function):
        yield name
        for place, each in enumerate(inspect.signature(function).parameters.values()):
            where = f" at {place}" if each.kind == each.POSITIONAL_OR_KEYWORD else ""
            if each.name != "self":
                yield f"{name} {each.name}{where}{', required' * (each.default is each.empty and bool(where))}"

    for name in set(api.__all__) - {"BadSample", "Sources"}:
        yield from arguments(name, getattr(api, name))
    yield from ("BadSample", "Sources")
    for name in (
        "Audio.resampled",
        "Audio.save",
        "Synthesizer.say",
        "Synthesizer.stream",
        "Voice.say",
        "Voice.sentences",
    ):
        yield from arguments(name, getattr(getattr(api, name.split(".")[0]), name.split(".")[1]))


def flags():
    """Each command and task with each of its flags, from the reference that another test holds to the code."""
    for section in (ROOT / "docs/flags.md").read_text().split("\n## ")[1:]:
        title = section.partition("\n")[0].replace("`", "").lower()
        yield title
        yield from (f"{title} {flag}" for flag in re.findall(r"^  (--[\w-]+)", section, re.MULTILINE))


def test_the_public_surface_is_the_listed_one():
    listed, present = set((PROMISED / "surface.txt").read_text().splitlines()), {*python_names(), *flags()}
    assert not listed - present, "these were promised"
    assert not present - listed, "add these to tests/promised/surface.txt, if they are meant to be kept for good"


@pytest.mark.parametrize("version", STORED)
def test_a_stored_dataset_run_and_export_open_whole(version):
    shutil.copytree(PROMISED / version, ".", dirs_exist_ok=True)
    expected = json.loads(Path("expected.json").read_text())
    assert not any(each["loses_data"] for each in run("check", "data", "--json").json["problems"])
    assert run("show", "data", "--json").json == expected["samples"]
    assert run("batch", "run", "--steps", "1-2", "--json").json == expected["batches"]
    for model in ("run", "export"):
        loss = run("evaluate", model, "--input-dir", "data", "--json").json["loss"]
        assert loss == pytest.approx(expected["loss"], abs=1e-4)
    assert run("--config", "run", "--resume-from", "run", "--max-steps", 4, "--json").json["resumed_from_step"] == 2
    assert metric("run", "val_loss")[4] == pytest.approx(expected["loss_after_4_steps"], abs=1e-3)


def test_a_newer_format_is_refused_by_name():
    shutil.copytree(PROMISED / STORED[-1], ".", dirs_exist_ok=True)
    torch.save(torch.load("run/last.ckpt") | {"version": 99}, "newer.ckpt")
    for file in map(Path, ("data/dataset.json", "run/config.json", "export/config.json")):
        file.write_text(json.dumps(json.loads(file.read_text()) | {"version": 99}))
    assert "dataset.json has dataset format 99" in refused("show", "data")
    assert "config.json has run format 99" in refused("--config", "run")
    assert "config.json has export format 99" in refused("evaluate", "export")
    assert "newer.ckpt has checkpoint format 99" in refused("evaluate", "newer.ckpt")


def test_the_scripts_that_a_releases_manual_named_keep_their_paths():
    names = "bench_loader.py bench_prepare.py bench_probe.py bench_train.py bench_whisper.py coordinate_check.py "
    names += "kill_test.py make_demo_corpus.py slurm_prepare.sh slurm_train.sh try_install write_flags.py"
    assert [name for name in names.split() if not (ROOT / "scripts" / name).is_file()] == []
    assert "--sizes" in run("--help", program=[sys.executable, ROOT / "scripts/bench_train.py"]).out
