"""How many times real time an ONNX voice speaks on one thread, beside Piper. Both go from text to samples, once loaded.

    python scripts/benchmarks/bench_voice.py EXPORT SENTENCES

EXPORT is from `export VOICE EXPORT --format onnx`, and SENTENCES has a sentence of its language on each line. Piper
speaks English. It needs `pip install piper-tts huggingface_hub`, and nothing of whisper_train.
"""

import argparse
import json
import sys
import time
from collections.abc import Callable
from pathlib import Path

from measuring import spread

PIPER = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
ENGLISH = [
    "The ferry left before dawn, and when the fog had lifted we could no longer see the harbour or the hills.",
    "Nobody on board had made the crossing in winter, so the captain explained twice where the blankets were kept.",
    "Towards noon the wind turned, and the cook came up to ask whether anyone still wanted soup.",
] * 5
Speaker = Callable[[], float]  # says its sentences, and gives the seconds of speech


def ours(export: str, sentences: list[str]) -> Speaker:
    """The pauses that are put between sentences cost nothing, so they are not counted."""
    sys.path.insert(0, export)
    import numpy as np
    import speak

    reader = speak.load(threads=1)
    rate = reader.about["sample_rate"]
    return lambda: sum(np.count_nonzero(speak.say(reader, each, seed=0)) for each in sentences) / rate


def piper() -> Speaker:
    import onnxruntime
    from huggingface_hub import hf_hub_download
    from piper import PiperConfig, PiperVoice

    model, config = (hf_hub_download(PIPER[0], PIPER[1] + ending) for ending in ("", ".json"))
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    settings = PiperConfig.from_dict(json.loads(Path(config).read_bytes()))
    voice = PiperVoice(session=onnxruntime.InferenceSession(model, options), config=settings)
    return lambda: sum(
        len(part.audio_float_array) / part.sample_rate for each in ENGLISH for part in voice.synthesize(each)
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("export")
    parser.add_argument("sentences", type=Path)
    parser.add_argument("--turns", type=int, default=5)
    given = parser.parse_args()
    speakers = {"whisper_train": ours(given.export, given.sentences.read_text("utf-8").strip().splitlines())}
    speakers["Piper"], speeds = piper(), {"whisper_train": [], "Piper": []}
    for _ in range(given.turns):
        for name, speaker in speakers.items():
            began = time.perf_counter()
            speeds[name].append(speaker() / (time.perf_counter() - began))
    for name, own in speeds.items():
        print(f"{name:<14} {spread(own, '.1f')} times real time")
    print(f"{'ratio':<14} {spread([a / b for a, b in zip(*speeds.values(), strict=True)])}")


if __name__ == "__main__":
    main()
