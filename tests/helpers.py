"""Real tars and real processes for the tests."""

import io
import json
import os
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import tarfile
import tempfile
import time
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import psutil
import torch

from whisper_train.api import Shards, Sources
from whisper_train.data.loading.loaders import training_feed
from whisper_train.data.order.batching import Batching, Share
from whisper_train.data.shards.npy import write_npy

ROOT = Path(__file__).resolve().parent.parent
TASKS = ROOT / "tests" / "tasks"
PROGRAM = [sys.executable, "-m", "whisper_train"]


@dataclass
class Done:
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)

    @property
    def text(self):
        return self.out + self.err


@cache
def _launcher():
    return subprocess.Popen(
        [sys.executable, ROOT / "tests/launcher.py"], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, cwd=ROOT
    )


def _ask_launcher(words, env, **files):
    request = {"words": list(map(str, words)), "folder": os.getcwd(), "environment": dict(os.environ) | env}
    print(json.dumps(request | files), file=_launcher().stdin, flush=True)
    return int(_launcher().stdout.readline())


def _can_fork(program, env):
    """A command with an `env` that libraries read when they are imported has to start from nothing."""
    fresh = any(name.startswith(("HF_", "OMP_", "PYTHON", "LC_")) for name in env or {})
    return not fresh and program is PROGRAM and sys.platform == "linux"


def _launched(words, env):
    with tempfile.NamedTemporaryFile("r") as out, tempfile.NamedTemporaryFile("r") as err:
        return Done(_ask_launcher(words, env, out=out.name, err=err.name), out.read(), err.read())


class _ForkedJob:
    """A job that the launcher has started, with the methods of `subprocess.Popen` that the tests use."""

    def __init__(self, words, env, log):
        self.returncode, self._status = None, tempfile.NamedTemporaryFile("r")  # noqa: SIM115
        self.pid = _ask_launcher(words, env, out=log, err=log, status=self._status.name)

    def poll(self):
        if (status := Path(self._status.name).read_text()).endswith("\n"):
            self.returncode = int(status)
        return self.returncode

    def wait(self, timeout=300):
        wait_until(lambda: self.poll() is not None, timeout)
        return self.returncode

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self.pid, number)

    def kill(self):
        self.send_signal(signal.SIGKILL)

    def terminate(self):
        self.send_signal(signal.SIGTERM)


def run(*words, code=0, env=None, program=PROGRAM, **options):
    """Run a command line to its end, and hold it to the rules for every command."""
    if _can_fork(program, env) and not options:
        done = _launched(words, env or {})
    else:
        options |= {} if "input" in options else {"stdin": subprocess.DEVNULL}
        process = subprocess.run(
            [*program, *map(str, words)],
            capture_output=True,
            text=True,
            timeout=300,
            env=os.environ | (env or {}),
            **options,
        )
        done = Done(process.returncode, process.stdout, process.stderr)
    assert done.code == code, done.text
    assert "Traceback" not in done.text or "--debug" in words, done.text
    assert "Warning:" not in done.text or "--debug" in words, done.text
    return done


def refused(*words, code=2, **options):
    """The one error message of a command that must fail."""
    done = run(*words, code=code, **options)
    assert done.err.count("error: ") == 1, done.text
    return done.err[done.err.index("error: ") :]


def toy(data, *flags, model="", steps=12, name="run"):
    """The command line of a toy run in ./checkpoints/NAME."""
    task = f"{shlex.quote(str(TASKS / 'toy.py'))} {model}"
    words = ["--task", task, "--input-dir", data, "--max-steps", steps, "--batch-size", 8, "--log-every-n-steps", 1]
    return [
        *map(str, words),
        "--wandb",
        "disabled",
        "--json",
        *(["--run-name", name] if name else []),
        *map(str, flags),
    ]


@contextmanager
def started(words, env=None, program=PROGRAM, log="job.log"):
    """A job in a process group of its own, as under a scheduler."""
    with open(log, "w") as file:
        if _can_fork(program, env):
            process = _ForkedJob(words, env or {}, os.path.abspath(log))
        else:
            options = {"stdout": file, "stderr": file, "env": os.environ | (env or {}), "start_new_session": True}
            process = subprocess.Popen([*program, *map(str, words)], **options)
    try:
        yield process
    finally:
        if process.poll() is None:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "\n".join(path.read_text() for path in Path().glob("*.log"))
        time.sleep(0.02)


def all_gone(processes):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                return False
    return True


def on_nodes(commands, code=0):
    """Run a job on each node, and wait for all. A command is the arguments of `started`."""
    with ExitStack() as stack:
        jobs = [stack.enter_context(started(*each, log=f"node{number}.log")) for number, each in enumerate(commands)]
        assert [job.wait(200) for job in jobs] == [code] * len(jobs), [
            path.read_text() for path in Path().glob("node*.log")
        ]


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def lines(path):
    return Path(path).read_text().splitlines() if Path(path).exists() else []


def metric(folder, key):
    """A logged key by step. No step may have it twice."""
    rows = [row for row in map(json.loads, lines(Path(folder, "metrics.jsonl"))) if key in row]
    values = {row["step"]: row[key] for row in rows}
    assert len(values) == len(rows)
    return values


def stored(folder, name="last.ckpt"):
    return torch.load(Path(folder, name), weights_only=True)


def assert_same_run(one, other):
    """Bit for bit."""
    for part in ("state_dict", "optimizer", "ema"):
        torch.testing.assert_close(stored(one)[part], stored(other)[part], rtol=0, atol=0)
    for key in ("train_loss", "val_loss", "grad_norm", "lr-AdamW/default"):
        assert metric(one, key) == metric(other, key)
    assert metric(one, "train_loss")


def write_tar(path, members, format=tarfile.PAX_FORMAT):
    """`members` are (name, value) pairs; a value is bytes, text, a dict or an array."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, "w:gz" if path.suffix == ".gz" else "w", format=format) as archive:
        for name, value in members:
            value = json.dumps(value) if isinstance(value, dict) else value
            data = (
                write_npy(value)
                if isinstance(value, np.ndarray)
                else value.encode()
                if isinstance(value, str)
                else value
            )
            info = tarfile.TarInfo(name)
            info.size = len(data)
            archive.addfile(info, io.BytesIO(data))
    return path


def demo_corpus(folder, first=0, count=8, step=40):
    """Some of the demo's clips, of all three voices."""
    header, *rows = (ROOT / "whisper_train/demo/metadata.csv").read_text().splitlines()
    rows = rows[first::step][:count]
    for name in (row.partition(",")[0] for row in rows):
        Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / "whisper_train/demo" / name, Path(folder, name))
    Path(folder, "metadata.csv").write_text("\n".join([header, *rows]) + "\n")
    return Path(folder)


def train(task, data, *flags, name=None, steps=2, **options):
    """A short run in the folder `name`, which is by default the task's."""
    name = name or task.split()[0]
    own = ["--max-steps", steps, "--batch-size", 4, "--workers", 0, "--wandb", "disabled", "--checkpoint-dir", "."]
    return run("--task", task, "--input-dir", data, "--run-name", name, *own, *flags, **options)


def tokens(number):
    rng = np.random.default_rng(number)
    return rng.integers(1024, size=(4, rng.integers(6, 60)), dtype=np.int16)


def token_members(numbers):
    return [(f"k{number}.atoks.npy", tokens(number)) for number in numbers]


def token_shards(folder, sizes=(40, 3, 57), validation=23, first=0, suffix=".tar"):
    """Uneven training shards with keys from k{first}, and a validation shard of prime size."""
    for number, size in enumerate(sizes):
        write_tar(Path(folder, f"train-{number}{suffix}"), token_members(range(first, first + size)))
        first += size
    if validation:
        write_tar(Path(folder, f"validation-0{suffix}"), token_members(range(first, first + validation)))
    return Path(folder)


def feed_of(source, columns=("atoks",), loader="auto", batching=None, split="train", max_seconds=None, **options):
    """The feed of one dataset, or of a list of them. A batch is its samples."""
    paths = [str(each) for each in (source if isinstance(source, list) else [source])]
    dataset = Shards(Sources(paths, **options), split, columns, columns[0], collate=tuple, max_seconds=max_seconds)
    return training_feed(dataset, batching or Batching(size=8), 0, loader)


def read(feed, workers=0, steps=None):
    """The samples of one pass, or of that many training steps, and what was skipped."""
    samples, skipped = [], []
    source = feed.steps(range(1, steps + 1), Share(), workers) if steps else feed.once(Share(), workers)
    for number, step in enumerate(source, 1):
        if step.error:
            source.close()
            raise step.error
        samples += [sample for batch in step.batches for sample in batch.arguments]
        skipped += step.skipped
        if number == steps:
            source.close()
    return samples, skipped


def keys_of(feed, **options):
    return sorted(sample["__key__"] for sample in read(feed, **options)[0])
