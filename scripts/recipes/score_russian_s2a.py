"""Score the speech that the runs of `russian_s2a` make from the test sentences' semantic tokens.

    python scripts/recipes/score_russian_s2a.py OUT

Beside them stand Mimi's round trip, which is the best that its run can do, and Mimi's first codebook decoded alone,
which is what that run is given. The clips are written to OUT/clips.
"""

import sys
from pathlib import Path

import numpy as np
import torch

from whisper_train import api
from whisper_train.audio.io import Audio
from whisper_train.data.shards.members import Sample
from whisper_train.nn.sampling import Sampling
from whisper_train.scoring.error_rates import error_counts
from whisper_train.scoring.quality import dnsmos
from whisper_train.workflows.generated_speech import in_words
from whisper_train.workflows.recognisers import listener
from whisper_train.workflows.voice.held_out import samples_in


def sentences(data: Path) -> list[Sample]:
    samples = samples_in(api.Sources([str(data)]), "test", ("atoks", "stoks", "text"), sys.maxsize)
    return sorted(samples, key=lambda sample: sample["__key__"])


def generated(run: Path, samples: list[Sample], temperature: float) -> list[Audio]:
    model, stoks = api.load_model(run), [torch.tensor(sample["stoks"]) for sample in samples]
    return model.speak(stoks, [model.voice(None)] * len(stoks), Sampling(temperature, seed=0))


@torch.no_grad()
def main(out: Path) -> None:
    samples, mimi = sentences(out / "test-mimi"), api.load_model(out / "s2a")
    ways = {
        "generated": lambda: generated(out / "s2a", samples, 0),
        "first-codebook": lambda: [mimi.decoded(torch.tensor(each["atoks"][:1])) for each in samples],
        "round-trip": lambda: [mimi.decoded(torch.tensor(each["atoks"])) for each in samples],
        "mel-generated": lambda: generated(out / "s2a-mel", sentences(out / "test-mel"), 0.7),
    }
    listen = listener("openai/whisper-small", "cpu")
    (out / "clips").mkdir(exist_ok=True)
    for name, make in ways.items():
        clips = make()
        for number, clip in enumerate(clips):
            clip.save(out / "clips" / f"{number:02d}-{name}.wav")
        heard = [text for first in (0, 10) for text in listen(clips[first:][:10], ["ru"] * 10)]
        counts = [
            error_counts(each["text"], in_words(text, "ru"))["cer"] for each, text in zip(samples, heard, strict=True)
        ]
        edits, characters = np.sum(counts, axis=0)
        print(f"{name:<16} CER {edits / characters:.1%}, DNSMOS {np.mean(list(map(dnsmos, clips))):.2f}", flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
