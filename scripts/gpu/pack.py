"""Fill gpu_pack/ with what scripts/gpu_check needs on a machine without network: wheels, and a few real clips.

    python scripts/gpu/pack.py [SPEECHOCEAN762]

The wheels are those of wheels.txt, for Python 3.12 on x86-64 Linux. The clips come from speechocean762, in Kaldi's
layout, and are stored as FLAC, which is read without av. The pack and the checkout together may take 64 MiB, and a
larger pack is not written.
"""

import argparse
import csv
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path

import soundfile
from places import HERE, MIB, PACK, ROOT

LIMIT_MIB = 64
PLATFORMS = [f"manylinux{glibc}_x86_64" for glibc in ("_2_28", "_2_27", "_2_24", "_2_17", "2014")]
SPEAKERS, CLIPS = 4, {"train": 16, "validation": 2}  # of each speaker
CREDIT = """These clips and their transcripts are a part of speechocean762, by Junbo Zhang and others,
SpeechOcean and Xiaomi. The corpus is free for commercial and other use.
"""


def download_wheels(folder: Path) -> None:
    words = [sys.executable, "-m", "pip", "download", "--no-deps", "--only-binary=:all:", "--python-version=3.12"]
    words += [f"--platform={each}" for each in PLATFORMS]
    words += [f"--requirement={HERE / 'wheels.txt'}", f"--constraint={ROOT / 'constraints.txt'}", f"--dest={folder}"]
    if (done := subprocess.run(words, capture_output=True, text=True)).returncode:
        sys.exit(f"{done.stderr[-2000:]}error: pip could not download the wheels.")


def kaldi_table(path: Path) -> dict[str, str]:
    return dict(line.split(maxsplit=1) for line in path.read_text().splitlines())


def copy_clips(corpus: Path, folder: Path) -> None:
    """The first clips of speakers from all over the corpus, with a table of their texts, speakers and splits."""
    files, texts, speakers = (kaldi_table(corpus / "train" / name) for name in ("wav.scp", "text", "utt2spk"))
    names, splits = sorted(set(speakers.values())), [split for split, count in CLIPS.items() for _ in range(count)]
    folder.mkdir()
    rows = [["file_name", "transcription", "speaker", "split"]]
    for speaker in names[:: max(1, len(names) // SPEAKERS)][:SPEAKERS]:
        for key, split in zip((key for key in files if speakers[key] == speaker), splits, strict=False):
            soundfile.write(folder / f"{key}.flac", *soundfile.read(corpus / files[key]))
            rows.append([f"{key}.flac", texts[key].lower(), f"speaker{speaker}", split])
    with open(folder / "metadata.csv", "w", newline="") as file:
        csv.writer(file).writerows(rows)


def checkout_files() -> list[Path]:
    """All that git tracks or would track."""
    words = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    names = subprocess.run(words, cwd=ROOT, capture_output=True, text=True, check=True).stdout.split("\0")
    return [ROOT / name for name in names]


def mib(paths: Iterable[Path]) -> float:
    return sum(path.stat().st_size for path in paths if path.is_file()) / MIB


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("corpus", nargs="?", type=Path, default=ROOT.parent / "shared/data/speechocean762")
    parser.add_argument("--limit-mib", type=float, default=LIMIT_MIB, help="for the pack and the checkout together")
    arguments = parser.parse_args()
    if not (arguments.corpus / "train/wav.scp").is_file():
        parser.error(f"{arguments.corpus} has no train/wav.scp. Get speechocean762 from OpenSLR, and name its folder.")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name, "pack")
        download_wheels(folder / "wheels")
        copy_clips(arguments.corpus, folder / "clips")
        (folder / "CREDIT.txt").write_text(CREDIT)
        pack, checkout = mib(folder.rglob("*")), mib(checkout_files())
        print(f"pack {pack:.1f} + checkout {checkout:.1f} = {pack + checkout:.1f} MiB, of {arguments.limit_mib:g}")
        if pack + checkout > arguments.limit_mib:
            sys.exit("error: that is too much. Remove untracked files, or take a wheel out of scripts/gpu/wheels.txt.")
        if PACK.exists():
            shutil.rmtree(PACK)
        shutil.move(folder, PACK)
    print(f"Copy the checkout with {PACK.name}/ to the GPU machine, and run there: scripts/gpu_check FOLDER")


if __name__ == "__main__":
    main()
