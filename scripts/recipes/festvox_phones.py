"""Write festvox-ru with its phone strings and no times, or score the durations that `prepare` found for them.

    python scripts/recipes/festvox_phones.py PACKAGE OUT [--score]

The corpus is OUT/phones, and the dataset that is scored is OUT/aligned.
"""

import io
import sys
import tarfile
from pathlib import Path

import numpy as np
from festvox_ru import TEST_EVERY, VOICE

from whisper_train.codecs.spectra import MelSettings


def timed_phones(label_file: Path) -> tuple[list[str], list[float]]:
    """The phones, and the second at which each ends. A run of pauses is one pause."""
    rows = [line.split() for line in label_file.read_text().partition("#")[2].strip().splitlines()]
    rows = [row for row, after in zip(rows, [*rows[1:], [""]], strict=True) if not row[-1] == after[-1] == "pau"]
    return [row[-1] for row in rows], [float(row[0]) for row in rows]


def write_corpus(voice: Path, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    rows = ["file_name,ph_seq,split"]
    for number, recording in enumerate(sorted(voice.glob("wav/*.wav")), 1):
        if not (folder / recording.name).exists():
            (folder / recording.name).symlink_to(recording.resolve())
        phones = " ".join(timed_phones(voice / "lab" / f"{recording.stem}.lab")[0])
        rows.append(f"{recording.name},{phones},{'train' if number % TEST_EVERY else 'test'}")
    (folder / "metadata.csv").write_text("\n".join(rows) + "\n")


def score(voice: Path, data: Path, split: str) -> None:
    """Every boundary of a clip that the aligner refused counts as missed."""
    errors, refused = [], 0
    for shard in sorted(data.glob(f"{split}/durations/*.tar")):
        with tarfile.open(shard) as tar:
            for member in (each for each in tar if each.name.endswith(".durations.npy")):
                true = np.array(timed_phones(voice / "lab" / f"{Path(member.name).name.split('.')[0]}.lab")[1][:-1])
                frames = np.load(io.BytesIO(tar.extractfile(member).read()))
                errors.append(abs(frames.cumsum()[:-1] / MelSettings().rate - true) if frames.size else true + np.inf)
                refused += not frames.size
    every = np.concatenate(errors)
    within = ", ".join(f"{(every <= limit / 1000).mean():.1%} within {limit} ms" for limit in (20, 30, 50))
    print(f"{split}: {len(errors)} clips, {refused} of them refused; of {len(every):,} boundaries, {within}")


if __name__ == "__main__":
    voice, out = Path(sys.argv[1], VOICE), Path(sys.argv[2])
    if "--score" in sys.argv:
        for split in ("validation", "test"):
            score(voice, out / "aligned", split)
    else:
        write_corpus(voice, out / "phones")
