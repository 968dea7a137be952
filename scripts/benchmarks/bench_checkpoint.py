"""How long a checkpoint holds up training: written in the background, and the same one written in the foreground.

    python scripts/benchmarks/bench_checkpoint.py [--task "s2a --size small"] [--rounds 5] [--folder DIR]

A real run takes one step on a clip of a few tokens, which fills the optimiser's state. Its save is then repeated, both
ways in turns. While the thread writes, small matrix products stand in for training, to show what that still loses.
"""

import argparse
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from measuring import spread

from whisper_train.runs.history import History
from whisper_train.support import console
from whisper_train.support.quiet import quiet_libraries
from whisper_train.train import state
from whisper_train.train.fit import fit
from whisper_train.train.saver import Saver
from whisper_train.workflows.request import make_request

sys.path.insert(0, str(Path(__file__).resolve().parents[2] / "tests"))
from helpers import write_tar


def one_clip(folder: Path) -> str:
    """A dataset for `s2a` or `t2s` with one very short clip in each split."""
    clip = {"atoks.npy": np.zeros((4, 9), int), "stoks.npy": np.zeros(3, int), "spk_emb.npy": np.ones(192, "f")}
    for split in ("train", "validation"):
        write_tar(
            folder / f"{split}-0.tar", [(f"{split}.{name}", each) for name, each in (clip | {"txt": "a"}).items()]
        )
    return f"{folder} --vq-codes 513"


def work_until(done: Callable[[], bool]) -> tuple[int, float]:
    """How many products were made, in how many seconds."""
    matrix, count, began = torch.ones(256, 256), 0, time.perf_counter()
    while not done():
        matrix @ matrix
        count += 1
    return count, time.perf_counter() - began


def one_round(saver: Saver, save: Callable[[Saver, History, bool], None], history: History) -> dict[str, float]:
    began = time.perf_counter()
    save(saver, history, False)
    foreground, saver.write_seconds, began = time.perf_counter() - began, None, time.perf_counter()
    save(saver, history, True)
    background = time.perf_counter() - began
    count, writing = work_until(lambda: saver.write_seconds is not None or time.perf_counter() > began + 600)
    saver.wait()
    end = time.perf_counter() + 2
    usual_count, usual_seconds = work_until(lambda: time.perf_counter() > end)
    lost = writing - count * usual_seconds / usual_count
    return {"foreground": foreground, "background": background, "the thread's write": writing, "work lost to it": lost}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--task", default="s2a --size small")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--folder", help="on the disk to write to; by default the temporary folder")
    arguments = parser.parse_args()
    save, rounds = Saver.save, list[dict[str, float]]()

    def save_in_turns(saver: Saver, history: History, background: bool) -> None:
        print(f"{arguments.task} on {saver.task.device}: {console.size(state.size_of(saver.task))} in a checkpoint")
        rounds.extend(one_round(saver, save, history) for _ in range(1 + arguments.rounds))

    quiet_libraries()
    Saver.save = save_in_turns
    with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
        flags = {"task": arguments.task, "input_dir": one_clip(Path(folder, "data")), "checkpoint_dir": folder}
        fit(
            make_request(
                flags | {"max_steps": 1, "batch_size": 1, "workers": 0, "devices": 1, "wandb": "disabled"}, None
            )
        )
    (first, *later), seconds = rounds, defaultdict[str, list[float]](list)
    for each in later:
        for name, value in each.items():
            seconds[name].append(value)
    for name, values in seconds.items():
        print(f"{name:<20}{spread(values)} s; the first time {first[name]:.2f} s")
    ratio = statistics.median(each["background"] / each["foreground"] for each in later)
    print(f"The pause is {ratio:.1%} of the foreground's. The first also has to get the snapshot's memory.")


if __name__ == "__main__":
    main()
