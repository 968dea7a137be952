"""Divide festvox-ru into recordings to train on and its 20 test sentences, without its timed phones.

    python scripts/recipes/festvox_ru.py PACKAGE OUT [MINUTES]

PACKAGE is the unpacked Debian package. OUT/train and OUT/test get links to the recordings, and their prompts. With
MINUTES, OUT/train has only that much speech.
"""

import sys
from pathlib import Path

import soundfile

VOICE = "usr/share/festival/voices/russian/msu_ru_nsh_clunits"
TEST_EVERY = 31


def write_corpus(voice: Path, prompts: list[str], folder: Path) -> None:
    """A corpus in Festvox's layout, of the recordings that `prompts` name."""
    for part in ("etc", "wav"):
        (folder / part).mkdir(parents=True, exist_ok=True)
    (folder / "etc/txt.done.data").write_text("".join(f"{each}\n" for each in prompts), "utf-8")
    for name in (f"wav/{each.split()[1]}.wav" for each in prompts):
        if not (folder / name).exists():
            (folder / name).symlink_to((voice / name).resolve())


def main(package: str, out: str, minutes: str = "inf") -> None:
    voice = Path(package, VOICE)
    prompts = sorted((voice / "etc/txt.done.data").read_text("utf-8").strip().splitlines())
    test, train, seconds = prompts[TEST_EVERY - 1 :: TEST_EVERY], [], 0.0
    for prompt in (each for each in prompts if each not in test):
        seconds += soundfile.info(voice / f"wav/{prompt.split()[1]}.wav").duration
        train += [prompt] * (seconds <= 60 * float(minutes))
    write_corpus(voice, train, Path(out, "train", voice.name))
    write_corpus(voice, test, Path(out, "test", voice.name))


if __name__ == "__main__":
    main(*sys.argv[1:])
