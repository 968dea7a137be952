"""Score a fine-tuned whisper-tiny and the original on one long recording, in `transformers` and in faster-whisper.

    python scripts/recipes/long_form.py OUT LJSPEECH

OUT holds the exports `transformers` and `ctranslate2`, and `original-ctranslate2`. The sentences of LJSPEECH are joined
with half a second between them. wav2vec 2.0 gives each word its time, by forced alignment. A segment's start or end is
off by its distance from the pause before its first word, or after its last.
"""

import re
import sys
from collections.abc import Iterator
from difflib import SequenceMatcher
from pathlib import Path

import transformers
from faster_whisper import WhisperModel

from whisper_train.audio.io import Audio, decode, joined
from whisper_train.families.recognition.pretrained import pretrained_ctc
from whisper_train.scoring.error_rates import error_counts, normalise

Segment = tuple[float, float, str]
Word = tuple[str, float, float]


def recording(corpus: Path) -> tuple[Audio, str, list[Word]]:
    rows = [line.split("|") for line in (corpus / "metadata.csv").read_text("utf-8").splitlines()]
    clips = [decode(next(corpus.glob(f"wavs/{row[0]}.*")).read_bytes()).resampled(16_000) for row in rows]
    aligner, words, start = pretrained_ctc("facebook/wav2vec2-base-960h"), [], 0.0
    for row, clip in zip(rows, clips, strict=True):
        words += [(each["word"], start + each["start"], start + each["end"]) for each in aligner.align(clip, row[-1])]
        start += clip.seconds + 0.5
    return joined(clips, 0.5), " ".join(row[-1] for row in rows), words


def in_transformers(model: str, audio: Audio) -> list[Segment]:
    pipeline = transformers.pipeline("automatic-speech-recognition", model)
    chunks = pipeline(audio.wave, return_timestamps=True, generate_kwargs={"language": "en"})["chunks"]
    return [(each["timestamp"][0], each["timestamp"][1] or audio.seconds, each["text"]) for each in chunks]


def in_faster_whisper(model: str, audio: Audio) -> list[Segment]:
    return [(each.start, each.end, each.text) for each in WhisperModel(model).transcribe(audio.wave, "en")[0]]


def time_errors(segments: list[Segment], words: list[Word], seconds: float) -> Iterator[float]:
    """For each end of a segment whose word was heard rightly."""
    heard = [normalise(text).split() for *_, text in segments]
    matcher = SequenceMatcher(
        None, [word for own in heard for word in own], [each[0] for each in words], autojunk=False
    )
    places = {here + step: there + step for here, there, size in matcher.get_matching_blocks() for step in range(size)}
    edges, count = [0, *(time for _, *times in words for time in times), seconds], 0
    for (start, end, _), own in zip(segments, heard, strict=True):
        for time, word, after in ((start, count, 0), (end, count + len(own) - 1, 1)) if own else ():
            if word in places:
                low, high = edges[2 * (places[word] + after) :][:2]
                yield max(0, low - time, time - high)
        count += len(own)


def main(out: str, corpus: str) -> None:
    transformers.logging.set_verbosity_error()
    audio, text, words = recording(Path(corpus))
    ways = {
        "transformers, original": (in_transformers, "openai/whisper-tiny"),
        "transformers, fine-tuned": (in_transformers, f"{out}/transformers"),
        "faster-whisper, original": (in_faster_whisper, f"{out}/original-ctranslate2"),
        "faster-whisper, fine-tuned": (in_faster_whisper, f"{out}/ctranslate2"),
    }
    for name, (transcribe, model) in ways.items():
        segments = transcribe(model, audio)
        heard, errors = (
            " ".join(each[2].strip() for each in segments),
            list(time_errors(segments, words, audio.seconds)),
        )
        (edits, length), marks = error_counts(text, heard)["wer"], len(re.findall("[,.;:?!]", heard))
        style = f"{marks} punctuation marks and {sum(map(str.isupper, heard))} capitals"
        times = f"{len(errors)} segment times are off by at most {max(errors):.2f} s"
        print(f"{name}: WER {edits / length:.1%} ({edits} of {length}), {style}; {times}\n  {heard}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
