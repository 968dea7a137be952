"""Make an audiobook with faults out of festvox-ru, or score how `prepare --align` has cut it.

    python scripts/recipes/festvox_book.py PACKAGE OUT [--score]

The first hour of sentences is joined into OUT/book/book.flac, and their text into one paragraph beside it. One sentence
in twenty is left out of the text, and another out of the audio. The other sentences go to OUT/others, to train on.

A sentence that is in both counts as recovered if clips of OUT/cut hold just its text, and begin and end within 0.3 s of
the silences at its joins. The corpus's timed phones say where those silences are.
"""

import json
import re
import sys
from pathlib import Path

import numpy as np
import soundfile
from festvox_ru import VOICE, write_corpus

from whisper_train.api import Sources
from whisper_train.data.loading.listing import list_samples

RATE, BOOK_SECONDS, REMOVED, TOLERANCE = 16_000, 3600, 0.05, 0.3


def speech_in(labels: Path) -> tuple[float, float]:
    """When a clip's first phone begins and its last ends."""
    phones = [line.split() for line in labels.read_text().partition("#\n")[2].splitlines() if line.strip()]
    ends, spoken = [0, *(float(each[0]) for each in phones)], [n for n, each in enumerate(phones) if each[2] != "pau"]
    return ends[spoken[0]], ends[spoken[-1] + 1]


def write_book(voice: Path, out: Path) -> None:
    prompts = sorted((voice / "etc/txt.done.data").read_text("utf-8").strip().splitlines())
    lengths = [soundfile.info(voice / f"wav/{each.split()[1]}.wav").duration for each in prompts]
    count = int(np.searchsorted(np.cumsum(lengths), BOOK_SECONDS)) + 1
    write_corpus(voice, prompts[count:], out / "others" / voice.name)
    unwritten, unread = np.random.default_rng(0).permutation(count)[: 2 * round(REMOVED * count)].reshape(2, -1)
    rows, written = [], []
    (out / "book").mkdir(exist_ok=True)
    with soundfile.SoundFile(out / "book/book.flac", "w", RATE, 1) as book:
        for number, prompt in enumerate(prompts[:count]):
            name, text = prompt.split()[1], prompt[prompt.index('"') + 1 : prompt.rindex('"')].replace("+", "")
            written += [text] * (number not in unwritten)
            if number not in unread:
                speech = [book.frames / RATE + each for each in speech_in(voice / f"lab/{name}.lab")]
                rows.append({"text": text, "speech": speech, "intact": bool(number not in unwritten)})
                book.write(soundfile.read(voice / f"wav/{name}.wav")[0])
    (out / "book/book.txt").write_text(" ".join(written), "utf-8")
    (out / "sentences.json").write_text(json.dumps(rows))


def letters(text: str) -> str:
    return re.sub(r"\W", "", text)


def score(out: Path) -> None:
    rows, samples = json.loads((out / "sentences.json").read_text()), list_samples(Sources([str(out / "cut")]))
    clips = sorted(
        (*(int(ms) / 1000 for ms in each["key"].rpartition("_")[2].split("-")), each["text"]) for each in samples
    )
    edges, recovered, wrong = [0, *(each for row in rows for each in row["speech"]), np.inf], 0, 0
    for number, row in enumerate(rows):
        before, first, last, after = edges[2 * number : 2 * number + 4]
        own = [clip for clip in clips if first <= (clip[0] + clip[1]) / 2 <= last]
        wrong += sum(letters(text) not in letters(row["text"]) for *_, text in own)
        if row["intact"] and letters("".join(text for *_, text in own)) == letters(row["text"]):
            starts_well = before - TOLERANCE <= own[0][0] <= first + TOLERANCE
            recovered += starts_well and last - TOLERANCE <= own[-1][1] <= after + TOLERANCE
    intact = sum(row["intact"] for row in rows)
    print(f"{recovered} of {intact} intact sentences are recovered ({recovered / intact:.1%}).")
    print(f"{wrong} of {len(clips)} clips have text that is not their sentence's.")


if __name__ == "__main__":
    score(Path(sys.argv[2])) if "--score" in sys.argv else write_book(Path(sys.argv[1], VOICE), Path(sys.argv[2]))
