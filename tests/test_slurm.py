"""Jobs under SLURM. Those that need a real one take minutes, and run with:

scripts/cluster/local_slurm FOLDER .venv/bin/pytest tests/test_slurm.py
"""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from helpers import PROGRAM, ROOT, assert_same_run, demo_corpus, metric, run, toy, wait_until

from whisper_train.api import UserError
from whisper_train.support.settings import Settings
from whisper_train.train.hardware import Hardware, rank_before_start

STEP = {"STEP_ID": 0, "JOB_ID": 7, "STEP_NUM_TASKS": 6, "STEP_NUM_NODES": 2, "STEP_TASKS_PER_NODE": "4,2"}
STEP |= {"PROCID": 3, "LOCALID": 3, "NODEID": 0, "JOB_NAME": "interactive", "NTASKS": 6}


def in_step(monkeypatch, gpus, **variables):
    for name, value in (STEP | variables).items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    return Hardware.choose(Settings(precision="32"))


@pytest.mark.parametrize("binding", [{"GPUS_PER_TASK": 1}, {"TRES_PER_TASK": "cpu=8,gres/gpu=1"}])
def test_a_task_that_sees_only_its_own_gpu_uses_it(monkeypatch, binding):
    hardware = in_step(monkeypatch, gpus=1, **binding)
    assert (hardware.world, hardware.device, rank_before_start()) == (6, torch.device("cuda", 0), 3)
    assert hardware.trainer_arguments()["devices"] == 1 and hardware.strategy == "ddp"


def test_tasks_take_the_nodes_gpus_in_turn_and_too_few_are_refused(monkeypatch):
    assert in_step(monkeypatch, gpus=4).device == torch.device("cuda", 3)
    with pytest.raises(UserError, match="started 4 processes on this node, which sees 1 GPU"):
        in_step(monkeypatch, gpus=1)


def test_the_shell_of_an_allocation_is_one_process(monkeypatch):
    assert in_step(monkeypatch, gpus=0, STEP_ID=0xFFFFFFFA, PROCID=0).world == 1


@pytest.fixture
def slurm(monkeypatch):
    """Runs one of SLURM's commands, and gives what it prints."""
    if "LOCAL_SLURM_CONF" not in os.environ:
        pytest.skip("not under scripts/cluster/local_slurm")
    monkeypatch.setenv("SLURM_CONF", os.environ["LOCAL_SLURM_CONF"])
    monkeypatch.setenv("WHISPER_TRAIN_PYTHON", sys.executable)
    return lambda *words: subprocess.run(list(map(str, words)), capture_output=True, text=True, check=True).stdout


def test_tasks_agree_with_one_process_however_they_are_asked_for(slurm, data):
    ways = {
        "one": [],
        "uneven": ["srun", "--nodes=2", "--ntasks=3"],
        "salloc": ["salloc", "--nodes=2", "--job-name=interactive", "srun", "--ntasks=2"],
        "shell": ["salloc", "--ntasks=2"],
    }
    for name, launcher in ways.items():
        said = run(*toy(data, "--workers", 0, model="--dropout 0", name=name), program=[*launcher, *PROGRAM]).err
        assert ("on 2 nodes" in said) == ("srun" in launcher) and said.count("Finished") == 1
        for key in ("train_loss", "val_loss"):
            assert metric(f"checkpoints/{name}", key) == pytest.approx(metric("checkpoints/one", key), abs=1e-4)


def test_a_job_that_hits_its_time_limit_twice_ends_with_the_weights_of_an_unbroken_run(slurm, data, monkeypatch):
    def submit(name, *flags):
        resources = ["--nodes=2", "--ntasks-per-node=1", "--gpus-per-node=0", "--cpus-per-task=1", *flags]
        words = toy(data, "--workers", 1, "--validate-every-n-steps", 50, steps=180, name=name)
        slurm("sbatch", *resources, f"--output={name}.log", ROOT / "scripts/slurm_train.sh", *words)
        wait_until(lambda: not slurm("squeue", "--noheader"), 900)
        return Path(f"{name}.log").read_text()

    assert "Finished 180 steps" in submit("unbroken")
    monkeypatch.setenv("TOY_SLEEP", "1")  # three minutes of steps, and the signal comes after about one
    said = submit("run", "--time=2", "--signal=USR1@30")
    assert said.count("Stopped by SIGUSR1 and saved") >= 2 and "Finished 180 steps" in said and "Traceback" not in said
    assert_same_run("checkpoints/run", "checkpoints/unbroken")


def test_an_array_prepares_what_one_process_does(slurm):
    flags = [demo_corpus("corpus", count=12, step=20), "--extract", "mel", "--shard-samples", 2]
    run("prepare", flags[0], "alone", *flags[1:])
    slurm(ROOT / "scripts/cluster/slurm_prepare.sh", 3, flags[0], "data", *flags[1:])
    wait_until(lambda: not slurm("squeue", "--noheader"), 600)
    assert len(list(Path().glob("slurm-*_*.out"))) == 3
    assert Path("data/dataset.json").read_bytes() == Path("alone/dataset.json").read_bytes()
