"""A synthetic singer in DiffSinger's layout, and how well a trained pair of models sings new scores in its manner.

    python scripts/recipes/synthetic_singer.py OUT          writes OUT/singer, OUT/dictionary.txt and OUT/song.ds
    python scripts/recipes/synthetic_singer.py OUT --score  compares OUT/variance and OUT/acoustic with the singer

It has three vowels, a hiss and a hum. It glides from note to note, and each consonant comes before its beat.
"""

import json
import sys
from pathlib import Path

import numpy as np
import soundfile

RATE, STEP = 44_100, 0.005  # samples a second; seconds between the values of a pitch curve
FORMANTS = {"a": (750, 1200), "i": (300, 2300), "u": (330, 800), "m": (250, 250)}
CONSONANT_SECONDS = {"s": 0.13, "m": 0.06}
NAMES = ["C", "C#", "D", "D#", "E", "F", "F#", "G", "G#", "A", "A#", "B"]


def compose(rng: np.random.Generator, syllables: int) -> tuple[dict[str, str], np.ndarray]:
    """A segment with all that a corpus gives, and the pitch at which the singer takes it."""
    notes, phonemes, sizes, words = [(0, 0.3, 0)], [("SP", 0.3)], [1], []
    for _ in range(syllables):
        consonant, vowel = rng.choice(["s", "m", ""]), rng.choice(["a", "i", "u"])
        own = [(rng.integers(55, 70), rng.choice([0.25, 0.4, 0.6]), slur) for slur in range(1 + (rng.random() < 0.25))]
        if consonant:
            seconds = CONSONANT_SECONDS[consonant]
            phonemes[-1:] = [(phonemes[-1][0], phonemes[-1][1] - seconds), (consonant, seconds)]
            sizes[-1] += 1
        notes, sizes, words = notes + own, [*sizes, 1], [*words, consonant + vowel]
        phonemes.append((vowel, sum(seconds for _, seconds, _ in own)))
    notes, phonemes = [*notes, (0, 0.2, 0)], [*phonemes, ("SP", 0.2)]
    held = [notes[1][0], *(note for note, *_ in notes[1:-1]), notes[-2][0]]
    steps, glide = np.repeat(held, [round(seconds / STEP) for _, seconds, _ in notes]), np.hanning(31)
    midi = np.convolve(np.pad(steps, 15, mode="edge"), glide / glide.sum(), "valid")
    columns = {
        "text": words,
        "ph_seq": [name for name, _ in phonemes],
        "ph_dur": [f"{seconds:.3f}" for _, seconds in phonemes],
        "ph_num": [*sizes, 1],
        "note_seq": [f"{NAMES[note % 12]}{note // 12 - 1}" if note else "rest" for note, *_ in notes],
        "note_dur": [seconds for _, seconds, _ in notes],
        "note_slur": [slur for *_, slur in notes],
    }
    return {name: " ".join(map(str, values)) for name, values in columns.items()}, 440 * 2 ** ((midi - 69) / 12)


def sing(row: dict[str, str], f0: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """The singer's recording of a segment."""
    ends = np.round(np.cumsum(np.array(row["ph_dur"].split(), float)) * RATE).astype(int)
    hertz = np.interp(np.arange(ends[-1]) / RATE, np.arange(len(f0)) * STEP, f0)
    phase, wave = 2 * np.pi * np.cumsum(hertz) / RATE, 1e-4 * rng.standard_normal(ends[-1])
    for name, start, end in zip(row["ph_seq"].split(), [0, *ends[:-1]], ends, strict=True):
        if name == "s":
            wave[start:end] += 0.02 * np.diff(rng.standard_normal(end - start + 1))
        for number in range(1, 20) if name in FORMANTS else ():
            gain = 0.02 + sum(1 / (1 + ((number * hertz[start:end] - each) / 120) ** 2) for each in FORMANTS[name])
            wave[start:end] += 0.1 * gain * np.sin(number * phase[start:end])
    return wave


def new_scores(count: int = 10) -> list[tuple[dict[str, str], np.ndarray]]:
    """Segments that the corpus does not have."""
    rng = np.random.default_rng(1)
    return [compose(rng, 6) for _ in range(count)]


def notes_alone(row: dict[str, str]) -> dict[str, str]:
    """What a user writes: the lyrics and the notes."""
    return {name: value for name, value in row.items() if not name.startswith("ph_")}


def write_corpus(out: Path, clips: int = 150, syllables: int = 6) -> None:
    rng, rows = np.random.default_rng(0), []
    (out / "singer/wavs").mkdir(parents=True, exist_ok=True)
    for number in range(clips):
        row, f0 = compose(rng, syllables)
        soundfile.write(out / f"singer/wavs/{number}.wav", sing(row, f0, rng), RATE)
        rows.append({"name": str(number)} | row)
    lines = [",".join(rows[0]), *(",".join(row.values()) for row in rows)]
    (out / "singer/transcriptions.csv").write_text("\n".join(lines) + "\n")
    entries = [f"{start}{vowel}\t{start} {vowel}" for start in ("s", "m", "") for vowel in "aiu"]
    (out / "dictionary.txt").write_text("\n".join(entries) + "\n")
    song = [notes_alone(row) | {"offset": 6 * place} for place, (row, _) in enumerate(new_scores())]
    (out / "song.ds").write_text(json.dumps(song, indent=1))


def score(out: Path) -> None:
    """Print how far the rendered song is from the singer's own, beside a plain reading of the notes."""
    from whisper_train.api import Audio, load_model
    from whisper_train.codecs.spectra import MelSettings, Pitch
    from whisper_train.families.voice.notes import Notes

    given = {"input": str(out / "song.ds"), "dictionary": [str(out / "dictionary.txt")]}
    filled, frames = load_model(out / "variance").infer(**given), MelSettings()
    song, tracker = (
        load_model(out / "acoustic").infer(**given, variance=str(out / "variance")),
        Pitch(frames.record("")),
    )
    errors = {"boundaries (ms)": [], "predicted pitch (cents)": [], "plain notes (cents)": [], "sung pitch (cents)": []}
    for (row, f0), ours in zip(new_scores(), filled, strict=True):
        true, found = (np.cumsum(np.array(each["ph_dur"].split(), float)) for each in (row, ours))
        clip = Audio(song.wave[ours["offset"] * song.rate :][: int(true[-1] * song.rate)], song.rate)
        heard, curve = tracker.encode(clip), np.array(ours["f0_seq"].split(), float)
        times = (np.arange(len(heard)) + 0.5) / frames.rate
        wanted, voiced = np.interp(times, np.arange(len(f0)) * STEP, f0), heard > 0
        predicted = np.interp(times, np.arange(len(curve)) * ours["f0_timestep"], curve)
        plain = 200 * 2 ** Notes.of(row).curve(frames.rate, len(heard))[:, 0]
        cents = [1200 * abs(np.log2(each[voiced] / wanted[voiced])) for each in (predicted, plain, heard)]
        for own, values in zip(errors.values(), [1000 * abs(true - found), *cents], strict=True):
            own.extend(values)
    for name, own in errors.items():
        print(f"{name}: a mean error of {np.mean(own):.1f}")


if __name__ == "__main__":
    (score if "--score" in sys.argv else write_corpus)(Path(sys.argv[1]))
