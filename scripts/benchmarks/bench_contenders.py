"""The processes that bench_train.py measures. Each trains or generates on one case, and prints one line of JSON."""

import json
import re
import resource
import shlex
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import redirect_stdout
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from types import SimpleNamespace
from unittest.mock import patch

import torch
from torch.nn import functional
from torch.optim.optimizer import register_optimizer_step_post_hook

from whisper_train.api import Sources
from whisper_train.contract.protocols import loss_terms
from whisper_train.data.loading.loaders import training_feed
from whisper_train.data.order.batching import Batching, Share
from whisper_train.nn.backends import kernels
from whisper_train.nn.devices import keep_freed_memory
from whisper_train.optim.groups import make_groups

CODES = 512
KERNELS = {"all kernels": "all", "attention kernel": "attention", "no kernels": "none"}  # the site's cpu_kernels
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


@dataclass
class Case:
    task: str
    size: str  # and any other arguments of the model
    data: str
    batch: int
    steps: int
    precision: str
    compiled: bool = False

    def __post_init__(self) -> None:
        self.module = import_module(f"whisper_train.tasks.{self.task}")
        self.dataset = self.module.load_datasets(Sources([self.data]), vq_codes=CODES)[0]

    def planned(self, pass_seconds: float | None = None) -> list:
        """The very steps that the command line takes."""
        feed = training_feed(self.dataset, Batching(self.batch), seed=0)
        return list(feed.steps(range(1, self.steps + 1), Share(pass_seconds=pass_seconds), workers=0))

    def our_model(self) -> torch.nn.Module:
        return self.module.make_model(self.size, dataset=self.dataset).to(DEVICE)

    def peer_model(self) -> torch.nn.Module:
        if self.task == "s2a":
            peer = import_module("whisperspeech.s2a_delar_mup_wds_mlang")
            return peer._make_model(self.size, 4, peer.Tunables(), spk_width=192, stoks_codes=CODES + 1).to(DEVICE)
        peer, lengths = import_module("whisperspeech.t2s_up_wds_mlang_enclm"), {"stoks_len": 750, "ttoks_len": 550}
        return peer._make_model(self.size, peer.Tunables(), SimpleNamespace(**lengths), stoks_codes=CODES + 1).to(
            DEVICE
        )


def now() -> float:
    if DEVICE.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def peak_bytes() -> int:
    if DEVICE.type == "cuda":
        return torch.cuda.max_memory_reserved()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def command_line(case: Case, *flags: str) -> None:
    from whisper_train.cli.main import main

    words = [
        "--task",
        f"{case.task} --size {case.size}",
        "--input-dir",
        f"{shlex.quote(case.data)} --vq-codes {CODES}",
    ]
    words += ["--batch-size", case.batch, "--max-steps", case.steps, "--precision", case.precision, "--devices", 1]
    if status := main([*map(str, words), *["--torch-compile"] * case.compiled, *flags, "--wandb", "offline"]):
        sys.exit(status)


def loop(case: Case, model: torch.nn.Module, steps: list[list[tuple]], **adam: bool) -> None:
    """A step as WhisperSpeech takes it: AdamW over the model's groups, clipping, and OneCycleLR."""
    tunables = SimpleNamespace(**model.tunables) if isinstance(model.tunables, dict) else model.tunables  # the peer's
    groups = make_groups(model, tunables.lr0, tunables.weight_decay)
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.95), **adam)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, [group["lr"] for group in groups], len(steps) + 4)
    if case.compiled:
        model.compile(dynamic=len({tuple(each.shape for each in passes[0]) for passes in steps}) > 1)
    for passes in steps:
        for arguments in passes:
            with torch.autocast(DEVICE.type, torch.bfloat16, enabled=case.precision == "bf16-mixed"):
                terms = loss_terms(model(*(each.to(DEVICE, non_blocking=True) for each in arguments)))
            (sum(terms.values()) / len(passes)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), tunables.clip_gradient_norm)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()


def bare_model_and_steps(case: Case) -> tuple[torch.nn.Module, list[list[tuple]]]:
    keep_freed_memory()
    model = case.our_model()
    steps = case.planned(model.cpu_pass_seconds if DEVICE.type == "cpu" else None)
    return model, [[batch.arguments for batch in step.batches] for step in steps]


def peer_batches(case: Case, padded: bool) -> Iterator[list[tuple]]:
    """Our batches in the peer's form: padded to 30 s as it trains, or only to their longest clip."""

    def fitted(tokens: torch.Tensor, before: int, full: int, value: int) -> torch.Tensor:
        return functional.pad(tokens, (before, (full - tokens.shape[-1] if padded else 1) - before), value=value)

    for step in case.planned():
        if case.task == "s2a":
            stoks, atoks, speakers = step.batches[0].arguments
            frames = 2250 if padded else atoks.shape[2] + 4
            rows = [functional.pad(atoks[:, q], (q + 1, 0), value=1025) for q in range(4)]
            rows = [functional.pad(row, (0, frames - row.shape[1]), value=1024) for row in rows]
            yield [(fitted(stoks, 1, 750, CODES), torch.stack(rows, dim=1), speakers)]
        else:
            text, languages, cps, stoks = step.batches[0].arguments
            text = [fitted(text, before, 550, 0) for before in (1, 0)]
            stoks = [fitted(stoks.where(stoks >= 0, CODES), before, 750, CODES) for before in (1, 0)]
            yield [(*text, languages, cps, *stoks, torch.arange(stoks[0].shape[1]))]


TRAINERS = {
    "whisper_train": command_line,
    "ours, not packed": lambda case: command_line(case, "--packing", "off"),
    "bare loop": lambda case: loop(case, *bare_model_and_steps(case), fused=True),
    "peer": lambda case: loop(case, case.peer_model(), list(peer_batches(case, padded=True))),
    "peer, unpadded": lambda case: loop(case, case.peer_model(), list(peer_batches(case, padded=False))),
}


def timed(training: Callable[[], None], steps: int) -> dict:
    """One clock for all: from the end of the first optimiser step to the end of the last."""
    ends, peaks = [], []

    def stepped(*_: object) -> None:
        peaks.append(peak_bytes())
        if len(peaks) in (1, steps):
            ends.append(now())

    register_optimizer_step_post_hook(stepped)
    torch.set_float32_matmul_precision("high" if DEVICE.type == "cuda" else "highest")
    training()
    return {"seconds": ends[1] - ends[0], "peaks": peaks}


def train(case: Case, contender: str) -> dict:
    """A contender of `KERNELS` is our command, in a process whose environment has chosen those kernels."""
    return timed(partial(TRAINERS["whisper_train" if contender in KERNELS else contender], case), case.steps)


def profile(case: Case, contender: str) -> dict:
    """The parts of a bare loop's time on a CPU that go to products, and to attention's products with their softmax."""
    (model, steps), call = bare_model_and_steps(case), kernels._run

    def named(name: str, description: bytes) -> None:
        with torch.profiler.record_function(name):
            call(name, description)

    loop(case, model, steps[:1], fused=True)
    with torch.profiler.profile() as profiler, patch.object(kernels, "_run", named):
        began = now()
        loop(case, model, steps, fused=True)
        seconds = now() - began
    own = {event.key: event.self_cpu_time_total / 1e6 / seconds for event in profiler.key_averages()}
    kinds = {"products": r"aten::(add|b)?mm|multiply", "attention": "attend"}
    return {kind: sum(own[key] for key in own if re.fullmatch(names, key)) for kind, names in kinds.items()}


def generate(case: Case, contender: str) -> dict:
    """Frames a second for the first clip, at the second try. The peer has its cache and its merged layers."""
    ours, arguments = contender == "whisper_train", case.planned()[0].batches[0].arguments
    model, first = (case.our_model() if ours else case.peer_model()).eval(), [each[:1].to(DEVICE) for each in arguments]
    if not ours:
        model.optimize(dtype=torch.float32, torch_compile=False)

    def frames(tokens: int) -> int:
        torch.manual_seed(0)
        if case.task == "s2a":
            stoks, quiet = first[0][:, :tokens], {"show_progress_bar": False}
            return (model.generate(stoks, first[2]) if ours else model.generate(stoks[0], first[2], **quiet)).shape[2]
        if ours:
            return len(model.generate(*first[:3], limit=tokens)[0])
        return model.generate(bytes(first[0][0].tolist()).decode(), N=tokens, show_progress_bar=False).shape[1]

    frames(5)
    began = now()
    return {"rate": frames(150) / (now() - began)}


if __name__ == "__main__":
    with redirect_stdout(sys.stderr):
        measure = {"train": train, "profile": profile, "generate": generate}[sys.argv[1]]
        result = measure(Case(**json.loads(sys.argv[3])), sys.argv[2])
    print(json.dumps(result))
