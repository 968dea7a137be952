"""Count what a GPU is given in 1,000 steps of s2a and t2s: shapes, passes and padding, and compare the losses.

    python scripts/benchmarks/bench_packing.py [--batches 16 32 128 600s] [--compare-every 20]

It needs no GPU, and times nothing. The clips are random tokens of 1 to 30 s, each with its own speaking rate of 12 to
18 characters a second. The losses of the first batch size are compared, packed and padded, in fp32 on a narrow model.
"""

import argparse
import tempfile
from importlib import import_module
from pathlib import Path

import numpy as np
import torch
import webdataset as wds

from whisper_train.api import Sources
from whisper_train.contract.protocols import loss_counts
from whisper_train.data.loading.feed import Batch
from whisper_train.data.loading.loaders import training_feed
from whisper_train.data.order.batching import Batching, Share
from whisper_train.support import console
from whisper_train.train.packer import Packer, shapes_for
from whisper_train.train.passes import Passes, weights_of

CLIPS, CODES, STEPS = 16_000, 512, 1000


def write_clips(folder: Path) -> None:
    rng = np.random.default_rng(0)
    for split, count in (("train", CLIPS), ("validation", 1)):
        with wds.TarWriter(str(folder / f"{split}-0.tar")) as writer:
            for number, seconds in enumerate(rng.uniform(1, 29.9, count)):
                columns = {
                    "atoks.npy": rng.integers(1024, size=(4, int(75 * seconds)), dtype="i2"),
                    "stoks.npy": rng.integers(CODES, size=int(25 * seconds) + 1, dtype="i2"),
                    "spk_emb.npy": rng.random(192, "f"),
                    "txt": "".join(rng.choice(list("etaoinshr"), int(rng.uniform(12, 18) * seconds))),
                }
                writer.write({"__key__": f"{split}{number}", **columns})


@torch.no_grad()
def loss(passes: Passes, batches: list[Batch]) -> float:
    counts = [loss_counts(passes.model, each.arguments, each.samples) for each in batches]
    terms = (passes.take(each, weights_of(own, counts)) for each, own in zip(batches, counts, strict=True))
    return float(sum(sum(each.values()) for each in terms))


def count(task: str, folder: str, batch: str, compare_every: int) -> None:
    module = import_module(f"whisper_train.tasks.{task}")
    dataset = module.load_datasets(Sources([folder]), vq_codes=CODES)[0]
    torch.manual_seed(0)
    model = module.make_model("micro", depth=2, heads=1, dataset=dataset)
    for parameter in model.parameters():  # as they begin, attention is even and the logits hardly differ
        parameter.data += 0.1 * torch.randn_like(parameter)
    feed = training_feed(dataset, Batching(seconds=float(batch[:-1])) if "s" in batch else Batching(int(batch)), 0)
    packer = Packer(model.packed_sides, shapes_for(feed, model.packed_sides))
    passes = Passes(model, torch.device("cpu"), tuple, lambda _: None, packer)
    padded, packed, real, differences = set(), [], 0, []
    for number, step in enumerate(feed.steps(range(1, STEPS + 1), Share(), workers=0), 1):
        parts = packer.divide(step).batches
        padded.add(tuple(each.shape for each in step.batches[0].arguments))
        packed, real = packed + [each.shape for each in parts], real + sum(each.lengths.sum() for each in parts)
        if compare_every and number % compare_every == 0:
            differences.append(abs(loss(passes, parts) - loss(passes, step.batches)))
    padding = 1 - real / sum(sum(each.positions) for each in packed)
    losses = f"{max(differences):.1e} in {len(differences)} steps" if differences else ""
    row = f"{task:<6}{batch:>6}{len(padded):>16}{len(set(packed)):>16}{len(packed) / STEPS:>16.2f}{padding:>10.1%}"
    print(f"{row}  {losses}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--batches", nargs="+", default=["16", "32", "128", "600s"], help="samples, or seconds")
    parser.add_argument("--compare-every", type=int, default=20, help="steps between comparisons; 0 for none")
    arguments = parser.parse_args()
    console.set_silent(True)
    print("task   batch   padded shapes   packed shapes   passes a step   padding  largest difference in the loss")
    with tempfile.TemporaryDirectory() as scratch:
        write_clips(Path(scratch))
        for name in ("s2a", "t2s"):
            for place, size in enumerate(arguments.batches):
                count(name, scratch, size, 0 if place else arguments.compare_every)
