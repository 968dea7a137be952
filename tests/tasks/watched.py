"""`s2a` or `t2s`, noting each value that the host reads from a tensor and each program that is compiled."""

import os
import sys
from importlib import import_module

import torch

task = import_module(f"whisper_train.tasks.{os.environ['WATCHED']}")
load_datasets, make_model, Tunables = task.load_datasets, task.make_model, task.Tunables


def note(line):
    with open("watched.log", "a") as file:
        file.write(line + "\n")


def watch(name):
    def read(tensor, *arguments, **options):
        callers, frame = {}, sys._getframe(1)
        while frame:
            callers[frame.f_code.co_name], frame = frame, frame.f_back
        on_host = {"loss_counts", "flops"} & set(callers)  # these look at the batch before it is copied
        if "training_step" in callers and not on_host:
            note(f"read in a step, by {next(iter(callers))}")
        if frame := callers.get("on_train_batch_end"):
            note(f"read after step {frame.f_locals['self'].task.steps_done}")
        return usual(tensor, *arguments, **options)

    usual = getattr(torch.Tensor, name)
    setattr(torch.Tensor, name, read)


def backend(graph, inputs):
    note("compiled")
    return graph.forward


if "--torch-compile" in sys.argv:
    compile_as_usual = torch.compile
    torch.compile = lambda *arguments, **options: compile_as_usual(*arguments, **options, backend=backend)
else:
    for method in ("item", "tolist", "numpy", "cpu", "__bool__", "__float__", "__int__"):
        watch(method)
