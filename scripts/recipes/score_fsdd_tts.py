"""Is the right digit heard, and the right speaker? Scores the runs that scripts/recipes/fsdd_tts leaves.

python scripts/recipes/score_fsdd_tts.py OUT FSDD
"""

import argparse
from pathlib import Path

import torch
from fsdd_judge import DIGITS, Judge, recordings

from whisper_train.api import Audio, Synthesizer, load_model

SEEDS = 5


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path)
    parser.add_argument("fsdd", type=Path)
    arguments = parser.parse_args()
    judge, real = Judge(arguments.fsdd), recordings(arguments.fsdd, "test")
    runs = [arguments.out / task for task in ("t2s", "s2a")]
    voice, s2a, names = Synthesizer(*runs), load_model(runs[1]), judge.speakers
    codec = s2a.maker("atoks")
    others = [names[(names.index(name) + 1 + number % 5) % 6] for number, (*_, name) in enumerate(real)]
    prompted = load_model(arguments.out / "prompted")

    def prompt(number: int) -> Audio:
        """A test clip of the other speaker, with another digit."""
        clips = [clip for clip, digit, name in real if name == others[number] and digit != real[number][1]]
        return clips[number % len(clips)]

    kinds = {
        "real test recordings": lambda: real,
        "the codec's round trip": lambda: [
            (codec.decode(torch.tensor(codec.encode(clip))), digit, name) for clip, digit, name in real
        ],
        "re-spoken in another voice": lambda: [
            (s2a.infer(clip, other, seed), digit, other)
            for seed, ((clip, digit, _), other) in enumerate(zip(real, others, strict=True))
        ],
        "the same from a voice prompt": lambda: [
            (prompted.infer(clip, prompt(seed), seed), digit, others[seed])
            for seed, (clip, digit, _) in enumerate(real)
        ],
        "from text": lambda: [
            (voice.say(DIGITS[seed % 10], names[seed // 10 % 6], seed=seed), seed % 10, names[seed // 10 % 6])
            for seed in range(60 * SEEDS)
        ],
    }
    print(f"{'':<28}{'clips':>6}{'digit':>8}{'speaker':>9}")
    for kind, make in kinds.items():
        digit, speaker = judge.accuracy(clips := make())
        print(f"{kind:<28}{len(clips):>6}{digit:>8.1%}{speaker:>9.1%}", flush=True)


if __name__ == "__main__":
    main()
