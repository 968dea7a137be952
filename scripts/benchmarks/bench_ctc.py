"""The `ctc` part of bench_train.py: our command beside a plain PyTorch loop over the same Conformer.

The loop takes batches at random and pads each to its longest clip. It uses torch's operators alone, and its audio is
decoded and padded before the clock starts. The clips are noise with random letters, log-normal in length around 6 s.
"""

import json
import os
import shlex
import sys
import tempfile
from contextlib import redirect_stdout
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
import webdataset as wds
from bench_contenders import DEVICE, timed
from measuring import output, spread

from whisper_train.api import Audio
from whisper_train.audio.io import encode
from whisper_train.cli.main import main
from whisper_train.data.loading.feed import Step
from whisper_train.data.loading.loaders import training_feed
from whisper_train.data.order.batching import Share
from whisper_train.support import console
from whisper_train.train.job import load_training_data
from whisper_train.workflows.request import make_request

RATE, OURS, PLAIN = 16_000, "whisper_train", "plain loop"


@dataclass
class Case:
    size: str
    data: str
    batch: int
    steps: int
    precision: str

    @property
    def flags(self) -> dict[str, object]:
        """Without the defaults for a small corpus, so that both sides do the same work."""
        own = {"task": f"ctc --size {self.size} --subsampling 2", "optimizer": "adamw", "ema_decay": "none"}
        own |= {"input_dir": f"{shlex.quote(self.data)} --speed 0 --gain-db 0 --reverb 0", "batch_size": self.batch}
        return own | {"max_steps": self.steps, "precision": self.precision, "devices": 1, "wandb": "offline"}

    def model_and_steps(self, by_length: bool) -> tuple[torch.nn.Module, list[Step]]:
        request = make_request(self.flags, None)
        dataset = replace(load_training_data(request)[0], by_length=by_length)
        steps = training_feed(dataset, request.batching, seed=0).steps(range(1, self.steps + 1), Share(), workers=0)
        return request.task.make_model(request.model_arguments, dataset, request.tunables), list(steps)


def write_clips(folder: Path, count: int) -> str:
    rng = np.random.default_rng(0)
    folder.mkdir()
    for split, clips in (("train", count), ("validation", 1)):
        with wds.TarWriter(str(folder / f"{split}-0.tar")) as writer:
            for number, seconds in enumerate(rng.lognormal(np.log(6), 0.5, clips).clip(1, 30)):
                audio = Audio(rng.normal(0, 0.05, round(RATE * seconds)).astype(np.float32), RATE)
                text = "".join(rng.choice(list("etaoinshr"), round(15 * seconds)))
                writer.write({"__key__": f"{split}{number}", "flac": encode(audio, "FLAC"), "txt": text})
    return str(folder)


def plain_loop(case: Case, model: torch.nn.Module, steps: list[Step]) -> None:
    optimizer = torch.optim.AdamW(model.to(DEVICE).parameters(), 1e-4)
    for step in steps:
        *tensors, texts = step.batches[0].arguments
        with torch.autocast(DEVICE.type, torch.bfloat16, enabled=case.precision == "bf16-mixed"):
            loss = model(*(each.to(DEVICE) for each in tensors), texts)[1]
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 5)
        optimizer.step()
        optimizer.zero_grad()


def command_line(case: Case) -> None:
    if status := main([f"--{name.replace('_', '-')}={value}" for name, value in case.flags.items()]):
        sys.exit(status)


def measure(case: Case, contender: str) -> dict:
    model, steps = case.model_and_steps(by_length=contender == OURS)
    training = partial(command_line, case) if contender == OURS else partial(plain_loop, case, model, steps)
    speech, padded = (sum(getattr(step, name) for step in steps[1:]) for name in ("seconds", "padded_seconds"))
    return {"rate": speech / timed(training, case.steps)["seconds"], "padding": 1 - speech / padded}


def compare(case: Case, turns: int) -> dict:
    rows = {OURS: [], PLAIN: []}
    for turn in range(turns):
        for name in list(rows)[:: -1 if turn % 2 else 1]:
            env = {"WANDB_ERROR_REPORTING": "false"} | ({"WHISPER_TRAIN_CPU_KERNELS": "none"} if name == PLAIN else {})
            with tempfile.TemporaryDirectory() as folder:
                words = sys.executable, __file__, name, json.dumps(asdict(case))
                rows[name].append(json.loads(output(*words, cwd=folder, env=os.environ | env)))
    print(f"  {'':<16}{'speech s/s':>24}{'ours over it':>22}{'padding':>10}")
    for name, own in rows.items():
        ratios = [ours["rate"] / each["rate"] for ours, each in zip(rows[OURS], own, strict=True)]
        rates = spread([each["rate"] for each in own], ".1f")
        print(f"  {name:<16}{rates:>24}{spread(ratios):>22}{own[0]['padding']:>10.0%}")
    return rows


if __name__ == "__main__":
    with redirect_stdout(sys.stderr):
        console.set_silent(True)
        result = measure(Case(**json.loads(sys.argv[2])), sys.argv[1])
    print(json.dumps(result))
