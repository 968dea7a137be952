"""Choose the best of the AN4 recipe's runs on validation and export it. Then score everything on the test split.

    python scripts/recipes/score_an4.py OUT

The streaming run is also fed each clip in pieces, and the ONNX exports are run in sherpa-onnx.
"""

import sys
import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import sherpa_onnx
import torch

from whisper_train import api
from whisper_train.audio.io import Wave
from whisper_train.scoring.error_rates import error_counts
from whisper_train.support import console
from whisper_train.workflows.voice.held_out import samples_in

RATE, CHUNK_MS, BEAM_SIZE = 16_000, 320, 8
CANDIDATES = "ctc", "transducer", "seq2seq"
Clips = list[tuple[Wave, str]]


def show_score(title: str, run: Path, **options: Any) -> None:
    result = api.evaluate(run, split="test", **options)
    low, high = result["intervals"]["wer"]
    print(f"{title:<44} {result['wer']:.1%} ({100 * low:.1f}-{100 * high:.1f})", flush=True)


def show_transcripts(title: str, heard: Iterable[str], clips: Clips) -> None:
    errors, words = np.sum([error_counts(text, own)["wer"] for (_, text), own in zip(clips, heard, strict=True)], 0)
    print(f"{title:<44} {errors / words:.1%}, {errors} errors in {words} words", flush=True)


def export_best(out: Path) -> None:
    tuned = {name: api.tune(out / name, out / "words.arpa") for name in CANDIDATES}
    for name, own in tuned.items():
        print(f"{name} on validation: {own['without_lm']:.1%}, and {own['wer']:.1%} with the language model")
    best = min(tuned, key=lambda name: tuned[name]["wer"])
    if not (out / "best").exists():
        api.export(out / best, out / "best", lm=out / "words.arpa")
    show_score(f"best, which is {best}", out / "best", input_dir=str(out / "data"))


def streamed(model: Any, wave: Wave, piece: int) -> str:
    stream = model.stream()
    words = [word for start in range(0, len(wave), piece) for word in stream.feed(wave[start : start + piece])]
    return " ".join(words + stream.finish())


def check_stream(run: Path, clips: Clips) -> None:
    model, began = api.load_model(run), time.process_time()
    heard = [streamed(model, wave, RATE // 50) for wave, _ in clips]
    speed = sum(len(wave) for wave, _ in clips) / RATE / (time.process_time() - began)
    same = sum(own == streamed(model, wave, len(wave)) for own, (wave, _) in zip(heard, clips, strict=True))
    show_transcripts("streaming, fed 20 ms at a time", heard, clips)
    print(f"  {speed:.0f} times real time; {same} of {len(clips)} clips have the words that they have when fed at once")
    whole = np.concatenate([wave for wave, _ in clips]), " ".join(text for _, text in clips)
    show_transcripts("streaming, all clips as one stream", [streamed(model, whole[0], RATE // 50)], [whole])


def in_sherpa(recogniser: Any, wave: Wave) -> str:
    stream = recogniser.create_stream()
    stream.accept_waveform(RATE, wave)
    if isinstance(recogniser, sherpa_onnx.OfflineRecognizer):
        recogniser.decode_stream(stream)
        return stream.result.text
    stream.accept_waveform(RATE, np.zeros(round(0.4 * RATE), "f"))  # it hears only whole chunks
    stream.input_finished()
    while recogniser.is_ready(stream):
        recogniser.decode_stream(stream)
    return recogniser.get_result(stream)


def loaders(name: str, folder: Path) -> Iterator[tuple[str, Callable[[], Any]]]:
    """What loads the export of the run `name`, in fp32 and in int8."""
    offline, online = sherpa_onnx.OfflineRecognizer, sherpa_onnx.OnlineRecognizer
    load, graphs = {
        "ctc": (offline.from_zipformer_ctc, {"model": "model"}),
        "transducer": (offline.from_transducer, {"encoder": "encoder", "decoder": "decoder", "joiner": "joiner"}),
        "streaming": (
            online.from_transducer,
            {"encoder": "streaming-encoder", "decoder": "decoder", "joiner": "joiner"},
        ),
    }[name]
    for kind, suffix in (("fp32", "onnx"), ("int8", "int8.onnx")):
        files = {part: f"{folder}/{graph}.{suffix}" for part, graph in graphs.items()}
        yield kind, partial(load, tokens=f"{folder}/tokens.txt", num_threads=1, **files)


def main(out: Path) -> None:
    console.set_silent(True)
    torch.set_num_threads(1)
    export_best(out)
    for name in ("default", *CANDIDATES, "streaming"):
        show_score(f"{name}, greedy", out / name)
    for name in CANDIDATES:
        show_score(f"{name}, beam of {BEAM_SIZE}", out / name, beam_size=BEAM_SIZE)
        show_score(f"{name}, with the language model", out / name, lm=out / "words.arpa")
    show_score(f"streaming, in chunks of {CHUNK_MS} ms", out / "streaming", chunk_ms=CHUNK_MS)
    samples = samples_in(api.Sources([str(out / "data")]), "test", ("audio", "text"), sys.maxsize)
    clips = [(each["audio"].resampled(RATE).wave, each["text"]) for each in samples]
    check_stream(out / "streaming", clips)
    for name in ("ctc", "transducer", "streaming"):
        if not (folder := out / f"{name}-onnx").exists():
            api.export(out / name, folder, format="onnx")
        for kind, load in loaders(name, folder):
            heard = map(partial(in_sherpa, load()), (wave for wave, _ in clips))
            show_transcripts(f"{name} in sherpa-onnx, {kind}", heard, clips)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
