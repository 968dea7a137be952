"""Starts `python -m whisper_train` with the slow libraries already imported, which saves most of a test's time.

Each command is still a process of its own, with its own folder, environment, output and exit status.
"""

import atexit
import gc
import importlib
import json
import os
import pkgutil
import runpy
import signal
import sys
from pathlib import Path

import whisper_train
from whisper_train.support.stand_ins import without_torchmetrics

os.environ["TORCH_CPP_LOG_LEVEL"] = "ERROR"  # the command sets it before it imports torch, which is too late here
with without_torchmetrics():
    importlib.import_module("whisper_train.train.fit")
own = [each.name for each in pkgutil.walk_packages(whisper_train.__path__, "whisper_train.") if "._" not in each.name]
for name in (
    "av",
    "jiwer",
    "PIL.Image",
    "torch._dynamo",
    "webdataset",
    "transformers.models.whisper.modeling_whisper",
    "transformers.pipelines",
    *own,
):
    importlib.import_module(name)
sys.modules["whisper_train.support.reading"].decode_text(b"[train]", "a file")  # which loads the detector's tables
gc.freeze()

for line in sys.stdin:
    request = json.loads(line)
    if child := os.fork():
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        if "status" not in request:
            print(status, flush=True)
        continue
    if "status" in request:  # a job in the background, with a parent of its own that notes how it ends
        if os.fork():
            os._exit(0)
        if child := os.fork():
            Path(request["status"]).write_text(f"{os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])}\n")
            os._exit(0)
        os.setsid()
        print(os.getpid(), flush=True)
    for number, path in enumerate([os.devnull, request["out"], request["err"]]):
        os.dup2(os.open(path, os.O_RDWR | os.O_APPEND), number)
    os.chdir(request["folder"])
    os.environ.clear()
    os.environ.update(request["environment"])
    sys.argv[1:], sys.path[0] = request["words"], request["folder"]
    signal.alarm(300)
    try:
        runpy.run_module("whisper_train", run_name="__main__", alter_sys=True)
    except SystemExit as ended:  # taking those libraries down again would take longer than most commands
        atexit._run_exitfuncs()
        sys.stdout.flush()
        os._exit(ended.code or 0)
