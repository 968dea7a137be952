"""Measure what training costs on many nodes and many shards.

    python scripts/benchmarks/bench_nodes.py [served] [resume] [shuffle] [sharded] [--repeats 3]

served   the bytes that a web server on loopback sends to 4 nodes in one epoch, over the size of the dataset
resume   the seconds of a command that resumes s2a and takes one step, on 5,000 shards and on 50
shuffle  how well a step and a stretch of steps are mixed, by the number of lanes, in a simulated plan
sharded  each rank's peak memory for a model of 0.8 GB on 4 ranks under fsdp, beside that for one of its 48 layers

The data is synthetic: s2a's three columns, with log-normal lengths around 6 s.
"""

import argparse
import http.server
import json
import os
import socket
import subprocess
import tempfile
import threading
import time
from contextlib import suppress
from functools import partial
from pathlib import Path

os.environ |= {"OMP_NUM_THREADS": "1", "no_proxy": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}

import bench_loader
import numpy as np
import psutil
from measuring import PROGRAM, output, spread

from whisper_train.data.order.batching import Batching
from whisper_train.data.order.lanes import LanePlan
from whisper_train.data.order.plan import Plan
from whisper_train.data.shards import catalogue, index
from whisper_train.tasks.s2a import COLUMNS

QUIET = ["--wandb", "disabled", "--accelerator", "cpu", "--precision", "32", "--workers", "0"]
READER = """
import torch
from torch import nn
from whisper_train.api import Shards, Sources

class Reader(nn.Module):
    def __init__(self, width, depth):
        super().__init__()
        self.layers = nn.ModuleList(nn.Sequential(nn.Linear(width, width), nn.Tanh()) for _ in range(depth))

    def forward(self, x):
        x = x[:, None].expand(-1, self.layers[0][0].in_features)
        for layer in self.layers:
            x = layer(x)
        return None, x.square().mean()

def collate(samples):
    return (torch.tensor([float(each["atoks"][0, 0]) / 1024 for each in samples]),)

def load_datasets(data: Sources):
    columns = ["atoks", "stoks", "spk_emb"]
    return [Shards(data, split, columns, "atoks", collate=collate) for split in ("train", "validation")]

def make_model(width: int = 4, depth: int = 1):
    return Reader(width, depth)
"""


def dataset(root: Path, train: int, validation: int, samples: int) -> Path:
    """That many shards of that many `samples`, with their indexes. They are links to four of them, to save the disk."""
    bench_loader.SHARD = samples
    source = bench_loader.write_tokens(root.with_name(f"{root.name}-source"), 4)
    record = json.loads((source / "dataset.json").read_text())
    entries = record["splits"]["train"]["shards"]
    record["columns"]["atoks"] |= {"kind": "synthetic"}  # so that no preview is made
    index.ensure([index.Tar(str(path)) for path in source.glob("train/*/*.tar")])
    for split, count in (("train", train), ("validation", validation)):
        own = [entries[number % 4] | {"name": f"{number:06d}.tar"} for number in range(count)]
        record["splits"][split] = {"samples": samples * count, "shards": own}
        for column in COLUMNS:
            (root / split / column / ".index").mkdir(parents=True)
            for number, entry in enumerate(own):
                old, new = (
                    source / "train" / column / entries[number % 4]["name"],
                    root / split / column / entry["name"],
                )
                os.link(old, new)
                os.link(index.beside(str(old)), index.beside(str(new)))
    (root / "dataset.json").write_text(json.dumps(record))
    return root


def distinct_dataset(root: Path, train: int, validation: int, samples: int) -> Path:
    """As `prepare` leaves one. No two shards are alike, since a node's cache would notice."""
    bench_loader.SHARD = samples
    record = json.loads((bench_loader.write_tokens(root, train + validation) / "dataset.json").read_text())
    entries = record["splits"]["train"]["shards"]
    for entry in entries[train:]:
        for column in COLUMNS:
            os.renames(root / "train" / column / entry["name"], root / "validation" / column / entry["name"])
    for split, own in (("train", entries[:train]), ("validation", entries[train:])):
        record["splits"][split] = {"samples": samples * len(own), "shards": own}
    (root / "dataset.json").write_text(json.dumps(record))
    index.ensure(tars := [index.Tar(str(path)) for path in root.glob("*/*/*.tar")])
    catalogue.store(tars)
    return root


def start_nodes(folder: Path, nodes: int, *words: object) -> list[subprocess.Popen]:
    """A process for each node, with an empty cache of its own."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        env = dict(os.environ) | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1])}
    command = [
        *PROGRAM,
        *map(str, words),
        *QUIET,
        "--num-nodes",
        str(nodes),
        "--checkpoint-dir",
        tempfile.mkdtemp(dir=folder),
    ]
    own = [{"NODE_RANK": str(node), "WHISPER_TRAIN_CACHE_DIR": tempfile.mkdtemp(dir=folder)} for node in range(nodes)]
    return [subprocess.Popen(command, env=env | each, stdout=subprocess.DEVNULL) for each in own]


class Counting(http.server.SimpleHTTPRequestHandler):
    def log_message(self, *_: object) -> None:
        pass

    def copyfile(self, source, target) -> None:
        self.server.sizes.append(os.fstat(source.fileno()).st_size)
        super().copyfile(source, target)


def served(folder: Path, repeats: int) -> None:
    root = distinct_dataset(folder / "served", 304, 16, 250)
    size = sum(path.stat().st_size for path in root.glob("*/*/*.tar"))
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), partial(Counting, directory=str(root)))
    threading.Thread(target=server.serve_forever, daemon=True).start()
    print(f"\nBytes served to 4 nodes in an epoch and its validation, over the dataset's {size / 1e6:.0f} MB")
    for name, flags in {"one lane": ["--lanes", 1], "the default, 8 lanes": []}.items():
        server.sizes, url = [], f"http://127.0.0.1:{server.server_port}"
        words = ["--task", folder / "reader.py", "--input-dir", url, "--epochs", 1, "--batch-size", 512, *flags]
        assert not any(each.wait() for each in start_nodes(folder, 4, *words))
        print(f"  {name:<22} {sum(server.sizes) / size:.3f}")
    server.shutdown()


def resume(folder: Path, repeats: int) -> None:
    roots = {shards: dataset(folder / f"resume-{shards}", shards, 1, 1000) for shards in (50, 5000)}
    print("\nSeconds to resume s2a micro and take a step, on shards of 1,000 clips, each time with an empty cache")
    for name, batch in {
        "by count": ["--batch-size", 8],
        "by seconds, 8 lanes": ["--batch-seconds", 240, "--lanes", 8],
    }.items():
        seconds = {shards: [] for shards in roots}
        for steps in range(1, repeats + 2):
            for shards, root in roots.items():
                words = ["--task", "s2a micro --depth 1 --heads 1", "--input-dir", root, *batch, "--max-steps", steps]
                words += ["--limit-validation", 0.01, "--checkpoint-dir", folder / name, "--run-name", shards, *QUIET]
                env, began = os.environ | {"WHISPER_TRAIN_CACHE_DIR": tempfile.mkdtemp(dir=folder)}, time.perf_counter()
                output(*PROGRAM, *words, env=env)
                seconds[shards] += [time.perf_counter() - began] * (steps > 1)
        more = np.subtract(seconds[5000], seconds[50]).tolist()
        print(f"  {name:<22} 50: {spread(seconds[50])}, 5,000: {spread(seconds[5000])}, more: {spread(more)}")


def shuffle(folder: Path, repeats: int) -> None:
    """Each shard has a value of its own, as if it held one speaker. A well-mixed batch has a mean near that of all."""
    rng, shards, size, batch = np.random.default_rng(0), 2000, 1000, 512
    values = rng.normal(size=shards)
    values, seconds = (
        (values - values.mean()) / values.std(),
        bench_loader.lengths(shards * size, 0).reshape(shards, -1),
    )
    print(f"\nAn epoch of {shards:,} shards of {size:,} clips, in steps of {batch}. Bias is the RMS of the mean value")
    print("  lanes            shards a step  bias of a step  of 100 steps  padding  more steps")
    for lanes in (1, 8, 64):
        kind = LanePlan if lanes > 1 else Plan
        plan = kind([np.full(shards, size)], lambda _, shard: seconds[shard], Batching(batch, lanes=lanes), 0)
        distinct, means, padded = [], [], 0.0
        for step in range(1, plan.steps_in(1) + 1):
            window = plan.window(step)
            chosen = window.steps[step - window.first_step]
            owners = np.array([piece.shard for piece in window.pieces])[window.piece[chosen]]
            distinct.append(len(set(owners.tolist())))
            means.append(values[owners].mean())
            padded += len(chosen) * float(window.seconds[chosen].max())
        biases = [np.sqrt(np.mean(np.convolve(means, np.ones(n) / n, "valid") ** 2)) for n in (1, 100)]
        waste, more = 1 - seconds.sum(dtype=float) / padded, len(means) * batch / seconds.size - 1
        print(f"  {lanes:<16}{np.mean(distinct):>14.0f}{biases[0]:>16.3f}{biases[1]:>14.3f}{waste:>9.1%}{more:>12.1%}")
    distinct = shards * (1 - (1 - 1 / shards) ** batch)
    print(f"  {'a full shuffle':<16}{distinct:>14.0f}{batch**-0.5:>16.3f}{(100 * batch) ** -0.5:>14.3f}")


def sharded(folder: Path, repeats: int) -> None:
    root = dataset(folder / "sharded", 4, 1, 16)
    print("\nThe peak of each rank's own memory in GB, mapped files aside, through 2 steps and a checkpoint")
    for name, depth in (("a model of one layer", 1), ("48 layers, 0.8 GB", 48)):
        words = [
            "--task",
            f"{folder / 'reader.py'} --width 2048 --depth {depth}",
            "--input-dir",
            root,
            "--max-steps",
            2,
        ]
        ranks, peaks = start_nodes(folder, 4, *words, "--strategy", "fsdp"), np.zeros(4)
        while any(each.poll() is None for each in ranks):
            for number, each in enumerate(ranks):
                with suppress(psutil.Error):
                    memory = psutil.Process(each.pid).memory_info()
                    peaks[number] = max(peaks[number], (memory.rss - memory.shared) / 1e9)
            time.sleep(0.02)
        assert not any(each.returncode for each in ranks)
        print(f"  {name:<22} {peaks.round(2).tolist()}", flush=True)


if __name__ == "__main__":
    parts = {each.__name__: each for each in (served, resume, shuffle, sharded)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["WHISPER_TRAIN_CACHE_DIR"] = f"{scratch}/cache"
        Path(scratch, "reader.py").write_text(READER)
        for part in arguments.parts:
            parts[part](Path(scratch), arguments.repeats)
