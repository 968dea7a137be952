"""A task that trains in milliseconds, with dropout, augmentation, batch norm and clips of many lengths.

The TOY_* variables stand in for what happens to a job from outside, and so are no part of a run's identity.
"""

import multiprocessing
import os
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import nn

from whisper_train.api import BadSample, Shards, Sources

DEFAULTS = {"warmup_steps": 3, "lr0": 0.5}
if os.environ.get("TOY_SPAWN"):
    multiprocessing.set_start_method("spawn", force=True)
if os.environ.get("TOY_OWN_DISK"):  # this node does not see the run folder
    Path.is_dir = lambda path: ".parts." not in path.name and os.path.isdir(path)


@dataclass
class Tunables:
    lr0: float = 0.01
    gain: float = 1.0


def augment(sample, rng, noise):
    if sample["atoks"].max() >= 1024:
        raise BadSample("a token is out of range")
    return sample | {"noise": noise * rng.normal()}


def collate(samples):
    tokens = nn.utils.rnn.pad_sequence([torch.tensor(each["atoks"][0]).long() for each in samples], True, -1)
    noise = torch.tensor([each["noise"] for each in samples]).float()
    return tokens, noise, [each["__key__"] for each in samples]


def load_datasets(data: Sources, noise: float = 0.1):
    def split(name, amount):
        return Shards(data, name, ["atoks"], "atoks", partial(augment, noise=amount), collate, {"classes": 16})

    return split("train", noise), split("validation", 0)


def note(name, line):
    if folder := os.environ.get("TOY_NOTES"):
        with open(Path(folder, name), "a") as file:
            file.write(line + "\n")


def noting(collective):
    def call(*arguments, **options):
        note(f"rank-{torch.distributed.get_rank()}", collective.__name__)
        return collective(*arguments, **options)

    return call


if os.environ.get("TOY_COLLECTIVES"):
    for name in ("all_gather", "all_gather_object", "broadcast_object_list"):
        setattr(torch.distributed, name, noting(getattr(torch.distributed, name)))


class Toy(nn.Module):
    def __init__(self, width, classes, dropout, norm, gain, ballast):
        super().__init__()
        self.classes, self.gain, self.right, self.counted, self.calls = classes, gain, 0, 0, 0
        self.embedding = nn.Embedding(classes, width)
        self.embedding.lr_scale, self.embedding.no_weight_decay = 3, True
        self.backbone = nn.Sequential(
            nn.Linear(width, width), nn.BatchNorm1d(width) if norm else nn.Tanh(), nn.Dropout(dropout)
        )
        self.layers = nn.ModuleList(
            nn.Sequential(nn.Linear(width, width), nn.GELU(), nn.Dropout(dropout)) for _ in range(2)
        )
        self.head = nn.Linear(width, classes)
        self.register_buffer("ballast", torch.zeros(ballast))  # makes a save last long enough to be killed in

    def setup(self, device):
        note("setup", f"{device} {os.getpid()}")

    def after_optimizer_step(self, step):
        note("steps", str(step))
        if os.environ.get("TOY_COLLECTIVES"):
            note(f"rank-{torch.distributed.get_rank()}", "step")

    def loss_counts(self, tokens, noise, keys):
        return (tokens >= 0).sum()

    def forward(self, tokens, noise, keys):
        self.calls += self.training
        note("train" if self.training else "validation", f"{self.calls} {' '.join(keys)}")
        time.sleep(float(os.environ.get("TOY_SLEEP" if self.training else "TOY_VALIDATION_SLEEP", 0)))
        if self.training and os.environ.get("TOY_OOM") in keys:
            torch.empty(1 << 50, dtype=torch.uint8)
        real = tokens >= 0
        classes = tokens[real] % self.classes
        x = self.embedding(classes) + noise[:, None].expand_as(tokens)[real][:, None]
        if self.training and os.environ.get("TOY_NAN") in [*keys, "always"]:
            x = x * torch.nan
        x = self.backbone(x)
        for layer in self.layers:
            x = x + layer(x)
        logits, targets = self.gain * self.head(x), (3 * classes + 1) % self.classes
        if not self.training:
            self.right += int((logits.argmax(dim=1) == targets).sum())
            self.counted += len(targets)
        return logits, {"class": nn.functional.cross_entropy(logits, targets), "size": 0.01 * x.square().mean()}

    def get_metrics(self):
        metrics = {"accuracy": (self.right, self.counted)}
        self.right = self.counted = 0
        return metrics

    def preview(self, batch):
        return {"weights": self.head.weight, "rows": [{"key": key} for key in batch[2]], "noise": np.eye(4)}


if os.environ.get("TOY_NO_HOOK"):  # with it, the host must know after each step whether it was taken
    del Toy.after_optimizer_step


def make_model(
    width: int = 16,
    dropout: float = 0.2,
    norm: bool = False,
    classes: int = 0,
    ballast: int = 0,
    dataset=None,
    tunables=None,
):
    return Toy(width, classes or dataset.info["classes"], dropout, norm, tunables.gain, ballast)
