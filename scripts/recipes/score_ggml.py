"""Score a Whisper run's export in whisper.cpp, beside the run itself.

    python scripts/recipes/score_ggml.py RUN EXPORT.bin DATA

RUN must have been evaluated on the test split of DATA. whisper.cpp decodes as the run does: greedily and without
timestamps. Where either repeats itself, the errors depend on when it gives up, so there is also a score without those
clips.
"""

import json
import sys
from pathlib import Path

import numpy as np
from pywhispercpp.model import Model

from whisper_train import api
from whisper_train.scoring.error_rates import error_counts, normalise
from whisper_train.scoring.mistakes import is_loop
from whisper_train.workflows.voice.held_out import samples_in


def main(run: str, export: str, data: str) -> None:
    rows = map(json.loads, Path(run, "evaluation-test.jsonl").read_text("utf-8").splitlines())
    by_run = {row["key"]: row["hypothesis"] for row in rows}
    options = {"n_threads": 1, "print_progress": False, "no_timestamps": True, "temperature_inc": 0.0}
    model, counts, looped, same = Model(export, redirect_whispercpp_logs_to=None, **options), [], [], 0
    for sample in samples_in(api.Sources([data]), "test", ("audio", "text", "language"), sys.maxsize):
        segments = model.transcribe(sample["audio"].resampled(16_000).wave, language=sample["language"])
        both = by_run[sample["__key__"]], " ".join(each.text for each in segments)
        counts.append([error_counts(sample["text"], each)["wer"] for each in both])
        looped.append(any(is_loop(normalise(sample["text"]), normalise(each)) for each in both))
        same += normalise(both[0]) == normalise(both[1])
    print(f"{same} of {len(counts)} clips have the same words in both")
    for title, kept in (
        ("all clips", counts),
        (f"without {sum(looped)} that loop", np.array(counts)[~np.array(looped)]),
    ):
        (ours, words), (theirs, _) = np.sum(kept, axis=0)
        print(f"{title}: the run {ours / words:.2%}, whisper.cpp {theirs / words:.2%}, of {words} words")


if __name__ == "__main__":
    main(*sys.argv[1:])
