"""What Mimi's few frames gain in training, and how soon streamed speech begins.

    python scripts/benchmarks/bench_mimi.py OUT

OUT is the folder of the recipe `russian_s2a`. Its two datasets hold the same speech, and the mel codec has EnCodec's
rates and sizes. `s2a` tiny trains on each in turns. Then `micro` models train briefly on Mimi's tokens, and speak.
"""

import json
import sys
import tempfile
import time
from pathlib import Path

from measuring import PROGRAM, output, spread

from whisper_train import api
from whisper_train.workflows.voice.held_out import samples_in

TURNS = 3


def train(task: str, data: Path, run: str, *flags: object) -> None:
    places = ["--input-dir", data, "--checkpoint-dir", Path(run).parent, "--run-name", Path(run).name]
    output(*PROGRAM, "--task", task, *places, "--batch-size", 8, "--workers", 0, "--wandb", "disabled", *flags)


def speed(data: Path, steps: int) -> float:
    """Seconds of speech a second, in the second half of a short run."""
    with tempfile.TemporaryDirectory() as folder:
        train(
            "s2a tiny",
            data,
            f"{folder}/run",
            "--max-steps",
            steps,
            "--log-every-n-steps",
            steps // 2,
            "--limit-validation",
            0.1,
        )
        rows = map(json.loads, Path(folder, "run/metrics.jsonl").read_text().splitlines())
        return [row[key] for row in rows if (key := "perf/audio_seconds_per_second") in row][-1]


def first_audio(out: Path) -> None:
    with tempfile.TemporaryDirectory() as folder:
        for task, steps in (("t2s", 300), ("s2a", 2)):  # how long t2s talks depends on its training
            train(f"{task} micro", out / "data-mimi", f"{folder}/{task}", "--max-steps", steps)
        voice, waits, speeds = api.Synthesizer(f"{folder}/t2s", f"{folder}/s2a"), [], []
    for number, sample in enumerate(samples_in(api.Sources([str(out / "test-mimi")]), "test", ["text"], 8)):
        pieces = voice.stream(sample["text"], seed=number)
        began, seconds = time.perf_counter(), next(pieces).seconds
        waits.append(time.perf_counter() - began)
        seconds += sum(piece.seconds for piece in pieces)
        speeds.append(seconds / (time.perf_counter() - began))
    print(
        f"{len(waits)} sentences: first audio after {spread(waits)} s, and then {spread(speeds, '.1f')} times real time"
    )


out = Path(sys.argv[1])
turns = [(speed(out / "data-mimi", 12), speed(out / "data-mel", 6)) for _ in range(TURNS)]
print(
    "seconds of speech a second with Mimi and with EnCodec's rates:",
    *(spread(own, ".0f") for own in zip(*turns, strict=True)),
)
print("ratio:", spread([mimi / other for mimi, other in turns]), flush=True)
first_audio(out)
