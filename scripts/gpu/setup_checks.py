"""What the other checks need: the packed wheels, a working device, the small models and the datasets."""

import json
import sys
from importlib import metadata
from pathlib import Path

from places import HERE, PACK
from runner import Attempt, Check, Failed

PROGRAM = [sys.executable, "-m", "whisper_train"]
SITE = "site"  # in the working folder, and on PYTHONPATH
ONE_THREAD = {"OMP_NUM_THREADS": "1"}
NO_GPU = ONE_THREAD | {"CUDA_VISIBLE_DEVICES": ""}
DESCRIBE = """
import json, os, platform, sys, torch
facts = {"python": platform.python_version(), "cores": os.cpu_count(), "device": sys.argv[1]}
torch.ones(8, 8, device=sys.argv[1]).sum().item()
if sys.argv[1] == "cuda":
    facts |= {"gpu": torch.cuda.get_device_name(), "gpus": torch.cuda.device_count(), "cuda": torch.version.cuda}
    facts |= {"cudnn": torch.backends.cudnn.version(), "gpu_bytes": torch.cuda.mem_get_info()[1]}
print(json.dumps(facts))
"""


def install(attempt: Attempt) -> None:
    """Into the working folder, so that the machine's own packages stay as they are."""
    options = ["--quiet", "--no-index", "--no-deps", "--no-compile", "--no-cache-dir", "--target", SITE]
    attempt.command(sys.executable, "-m", "pip", "install", *options, *sorted(PACK.glob("wheels/*.whl")))


def describe_machine(attempt: Attempt, device: str) -> None:
    lines = (HERE / "machine.txt").read_text().splitlines()
    versions = attempt.figures["versions"] = {}
    for name in (line.partition("==")[0] for line in lines if line and not line.startswith("#")):
        versions[name] = next((each.version for each in metadata.distributions(name=name)), "missing")
    try:
        attempt.figures |= json.loads(attempt.command(sys.executable, "-c", DESCRIBE, device))
    except Failed as error:
        remedy = " Without a GPU, add --rehearse." * (device == "cuda")
        raise Failed(f"torch did not compute on {device}: {error}.{remedy}") from None


def write_inputs(attempt: Attempt) -> None:
    attempt.command(sys.executable, HERE / "inputs.py", env=NO_GPU)


def prepare(attempt: Attempt, source: str | Path, flags: str) -> None:
    """On the CPU, so that a fault of `prepare` on the GPU cannot take every task with it."""
    attempt.command(*PROGRAM, "prepare", source, *flags.split(), env=NO_GPU)


def checks(device: str) -> list[Check]:
    tokens = "tokens --codec mel --semantic mel --semantic-codes 64 --language en"
    frames = "frames --for acoustic --val-fraction 0.2"
    return [
        Check("machine", lambda attempt: describe_machine(attempt, device)),
        Check("install", install),
        Check("inputs", write_inputs, ["machine", "install"]),
        Check("data/tokens", lambda attempt: prepare(attempt, PACK / "clips", tokens), ["machine", "install"]),
        Check("data/frames", lambda attempt: prepare(attempt, "timed", frames), ["inputs"]),
    ]
