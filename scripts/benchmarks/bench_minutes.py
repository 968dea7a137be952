"""When a command with --max-minutes really ends, by the wall clock around the whole process.

    python scripts/benchmarks/bench_minutes.py DATA [--minutes 5] [--tasks "s2a --size micro" ...] [-- TRAINING FLAGS]

DATA has audio, text and tokens, as after `prepare AN4 DATA --codec mel`. Each task is trained once, with its defaults.
"""

import argparse
import json
import sys
import tempfile
import time
from pathlib import Path

from measuring import PROGRAM, output

from whisper_train.reports.curves import read_curves
from whisper_train.runs.folder import config_of

TASKS = "s2a --size micro", "ctc --size micro", "pretrain apc --size micro"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--minutes", type=float, default=5)
    parser.add_argument("--tasks", nargs="+", default=TASKS)
    end = sys.argv.index("--") if "--" in sys.argv else len(sys.argv)
    arguments, flags = parser.parse_args(sys.argv[1:end]), sys.argv[end + 1 :]
    print(f"{'task':<28}{'minutes':>8}{'steps':>8}{'first estimate':>16}{'corrections':>13}{'last rate/peak':>16}")
    for task in arguments.tasks:
        with tempfile.TemporaryDirectory() as folder:
            words = ["--task", task, "--input-dir", arguments.data, "--max-minutes", arguments.minutes, *flags]
            began = time.monotonic()
            result = json.loads(output(*PROGRAM, *words, "--checkpoint-dir", folder, "--wandb", "offline", "--json"))
            minutes = (time.monotonic() - began) / 60
            _, (_, first), *later = config_of(result["run"])["length"]["plans"]
            rates = next(values for key, (_, values) in read_curves(result["run"]).items() if key.startswith("lr-"))
        steps = f"{result['steps']:>8,}{first:>16,}{len(later):>13}"
        print(f"{task:<28}{minutes:>8.2f}{steps}{rates[-1] / max(rates):>16.2%}", flush=True)


if __name__ == "__main__":
    main()
