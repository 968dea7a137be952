"""Check the trainer on a GPU machine without network. Run scripts/gpu/pack.py first, on a machine that has one.

The parts, in the order of how much they tell. Each stands alone, and ends within --minutes.

  tasks           every task trains, resumes, infers and is compared with the CPU, in bf16 and fp16; the gpu tests
  speed           a profile, and the benchmark beside WhisperSpeech
  compiled        s2a and t2s under --torch-compile
  compiled-speed  the benchmark with both sides compiled

FOLDER gets results.json, log.txt and trace.json.gz. The exit status is 1 if a check failed or could not be run.
"""

import argparse
import os
import re
import resource
import signal
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import chdir
from importlib.util import find_spec
from pathlib import Path

import setup_checks
import speed_checks
import suite_check
import task_checks
from places import PACK, ROOT
from runner import FAILED, Check, Results, Runner


def all_parts(device: str, jobs: int, folder: Path) -> dict[str, list[Check]]:
    return {
        "tasks": suite_check.checks(jobs) + task_checks.eager(device),
        "speed": speed_checks.eager(device, folder),
        "compiled": task_checks.compiled(device),
        "compiled-speed": speed_checks.compiled(device),
    }


def selected(setup: Sequence[Check], checks: Sequence[Check], pattern: str) -> list[Check]:
    """The `checks` whose names match, with all that they need, and each only once."""
    by_name = {each.name: each for each in [*setup, *checks]}
    names = {each.name for each in checks if re.search(pattern, each.name)}
    for check in reversed(by_name.values()):
        names |= set(check.needs) if check.name in names else set()
    return [check for name, check in by_name.items() if name in names]


def confine(work: Path, device: str) -> None:
    """Have every command use the packed wheels, stay off the network and keep its files in `work`."""
    for name in [name for name in os.environ if name.startswith(("WANDB_", "WHISPER_TRAIN_", "SLURM_", "HF_"))]:
        del os.environ[name]
    folders = "WHISPER_TRAIN_CACHE_DIR HF_HOME WANDB_CACHE_DIR WANDB_CONFIG_DIR WANDB_DATA_DIR TORCHINDUCTOR_CACHE_DIR"
    os.environ |= {name: str(work / name.lower()) for name in folders.split()}
    os.environ |= {"HF_HUB_OFFLINE": "1", "WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
    os.environ |= {"PIP_DISABLE_PIP_VERSION_CHECK": "1", "ORT_DISABLE_TELEMETRY": "1"}
    os.environ["PYTHONPATH"] = os.pathsep.join([str(ROOT), str(work / setup_checks.SITE)])
    os.environ |= {"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {}
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # without bytecode, each command starts three times as slowly
    if (torch := find_spec("torch")) and torch.cached and not os.path.exists(torch.cached):
        os.environ["PYTHONPYCACHEPREFIX"] = str(work / "bytecode")  # the packages' own folders may be read-only
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a command that hangs is aborted


def run_parts(runner: Runner, parts: dict[str, list[Check]], device: str, minutes: float) -> None:
    runner.announce([check for checks in parts.values() for check in checks])
    for name, checks in parts.items():
        began, facts = time.monotonic(), {"device": device, "began": time.strftime("%FT%TZ", time.gmtime())}
        runner.results.record("parts", {name: facts})
        runner.run(checks, 60 * minutes)
        seconds, counts = round(time.monotonic() - began), Counter(runner.statuses[each.name] for each in checks)
        runner.results.record("parts", {name: facts | {"seconds": seconds} | counts})
        print(f"== {name}, on {device} in {seconds} s: {', '.join(f'{n} {each}' for each, n in counts.items())}")


def main() -> int:
    options = {"description": __doc__, "formatter_class": argparse.RawDescriptionHelpFormatter}
    parser = argparse.ArgumentParser("scripts/gpu_check", **options)
    parser.add_argument("folder", metavar="FOLDER", type=Path, help="for the results, which are added to any there")
    parser.add_argument("parts", metavar="PART", nargs="*", help="by default all")
    parser.add_argument("--only", metavar="REGEX", default="", type=re.compile, help="these checks, and what they need")
    parser.add_argument("--minutes", type=float, help="the most that a part takes (default: 9.5, or 60 in a rehearsal)")
    parser.add_argument("--jobs", type=int, default=min(16, os.cpu_count() or 1), help="checks at a time")
    parser.add_argument("--rehearse", action="store_true", help="on the CPU, with few steps and a small benchmark")
    arguments = parser.parse_intermixed_args()
    device, folder = "cpu" if arguments.rehearse else "cuda", arguments.folder.resolve()
    known, setup = all_parts(device, arguments.jobs, folder), setup_checks.checks(device)
    if unknown := [name for name in arguments.parts if name not in known]:
        parser.error(f"there is no part {unknown[0]}. Choose from: {', '.join(known)}.")
    parts = {name: own for name in arguments.parts or known if (own := selected(setup, known[name], arguments.only))}
    if not parts:
        parser.error("--only matches no check. They have names such as ctc-gru/bf16-mixed/train.")
    if arguments.jobs < 1:
        parser.error("--jobs must be at least 1.")
    if not PACK.is_dir():
        parser.error(f"{PACK} is missing. Make it with scripts/gpu/pack.py, and copy it with the checkout.")
    try:
        runner = Runner(Results(folder), arguments.jobs)
    except (OSError, ValueError) as error:
        parser.error(f"{folder / 'results.json'} cannot be used: {error}. Name another folder.")
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: runner.stop.set())
    with tempfile.TemporaryDirectory(prefix="gpu_check-", ignore_cleanup_errors=True) as work, chdir(work):
        confine(Path(work), device)
        run_parts(runner, parts, device, arguments.minutes or (60 if arguments.rehearse else 9.5))
    for name in (name for name, status in runner.statuses.items() if status == FAILED):
        print(f"FAILED {name}: {runner.results.stored['checks'][name]['reason']}")
    print(f"The results are in {runner.results.path}")
    return 0 if runner.succeeded else 1


if __name__ == "__main__":
    sys.exit(main())
