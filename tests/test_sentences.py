"""Recognisers of sentences through the command line: language models, streams, subtitles, long recordings, exports."""

import json
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch
from helpers import PROGRAM, TASKS, demo_corpus, metric, refused, run, stored, train

from whisper_train import api
from whisper_train.audio.io import decode, joined
from whisper_train.corpora.subtitles import read_subtitles
from whisper_train.scoring.error_rates import normalise
from whisper_train.support.errors import UserError

SMALL = "--size micro --depth 1"


def corpus(count=8):
    """A dataset `data` whose validation clips are its training clips, and each clip's file and text."""
    source = demo_corpus("in", 0, count, step=25)
    for split, name in (("train", "data"), ("validation", "same")):
        api.prepare(source, name, extract="none", split=split, val_fraction=0)
    rows = run("show", "data", "--json").json
    return [next(source.glob(row["key"] + ".*")) for row in rows], [normalise(row["text"]) for row in rows]


def memorise(task, steps):
    flags = ["--tunables", "--time-masks 0 --band-masks 0 --dropout 0", "--warmup-steps", 5, "--ema-decay", 0.5]
    return train(task, "data --speed 0 --gain-db 0 --reverb 0 --validation same", *flags, steps=steps)


def wave_of(file):
    """With a silent end, since sherpa-onnx mirrors the sound into its last frame."""
    return np.pad(decode(file.read_bytes()).resampled(16_000).wave, (0, 400))


def in_sherpa(recogniser, wave):
    stream = recogniser.create_stream()
    stream.accept_waveform(16_000, wave)
    if not hasattr(recogniser, "is_ready"):
        recogniser.decode_stream(stream)
        return stream.result.text.strip()
    stream.accept_waveform(16_000, np.zeros(6400, "f"))
    stream.input_finished()
    while recogniser.is_ready(stream):
        recogniser.decode_stream(stream)
    return recogniser.get_result(stream).strip()


def test_a_streaming_transducer_from_training_to_a_pipe_and_sherpa_onnx():
    import sherpa_onnx

    files, _ = corpus()
    memorise(f"transducer {SMALL} --streaming", 100)
    assert metric("transducer", "metrics/wer")[100] < 0.1  # greedy, which needs sharp times for the units
    assert api.evaluate("transducer", chunk_ms=320, beam_size=3)["wer"] < 0.2

    model = api.load_model("transducer")
    offline = model.transcribe(clips := [api.Audio(wave_of(each), 16_000) for each in files])
    model.adjust(chunk_ms=320)
    chunked = model.transcribe(clips)
    samples = (np.pad(wave_of(files[0]), (0, 32_000)) * 32767).astype("<i2")
    with subprocess.Popen([*PROGRAM, "infer", "transducer", "-", "--stream"], stdin=-1, stdout=-1) as process:
        process.stdin.write(samples.tobytes()[:-1])
        process.stdin.flush()
        first = process.stdout.readline()  # while the stream is still open
        process.stdin.close()
        words = (first + process.stdout.read()).decode().split()
    stream = model.stream()
    assert process.returncode == 0 and words == stream.feed(samples[:-1]) + stream.finish()
    assert words[0] == chunked[0].split()[0]
    assert "ffmpeg" in refused("infer", "transducer", files[0], "--stream")

    run("export", "transducer", "out", "--format", "onnx")
    for kind in ("", ".int8"):
        parts = {name: f"out/{name}{kind}.onnx" for name in ("decoder", "joiner")} | {"tokens": "out/tokens.txt"}
        whole = sherpa_onnx.OfflineRecognizer.from_transducer(f"out/encoder{kind}.onnx", **parts)
        live = sherpa_onnx.OnlineRecognizer.from_transducer(encoder=f"out/streaming-encoder{kind}.onnx", **parts)
        assert [in_sherpa(whole, wave_of(each)) for each in files] == offline
        streamed = [in_sherpa(live, wave_of(each)) for each in files]
        assert sum(map(str.startswith, streamed, chunked)) >= 7


def test_seq2seq_takes_a_language_model_that_is_tuned_and_that_its_export_carries():
    files, texts = corpus()
    memorise(f"seq2seq {SMALL} --units characters", 25)
    built = run("lm", "data", "-o", "words.arpa", "--json").json
    assert built["sentences"] == len(texts) - 1 and built["perplexity"] < 5  # on the clip that is held out
    Path("text.txt").write_text("one")
    assert "is an input" in refused("lm", "text.txt", "-o", "text.txt", "--overwrite")
    tuned = run("tune", "seq2seq", "--lm", "words.arpa", "--limit", 8, "--beam-size", 2, "--json").json
    assert tuned["lm_weight"] > 0 and tuned["wer"] < tuned["without_lm"]

    (model := api.load_model("seq2seq")).adjust(lm="words.arpa")
    assert model.guide.weights.lm_weight == tuned["lm_weight"]
    api.lm("data", output="other.arpa", order=2)
    model.adjust(lm="other.arpa")
    assert model.guide.weights.lm_weight == 0.5  # which is untuned

    run("export", "seq2seq", "out", "--lm", Path("words.arpa").rename("moved.arpa"))
    Path("moved.arpa").unlink()
    arguments = ["--input-dir", "data --validation same", "--beam-size", 2]
    arguments += ["--against", "seq2seq", "--report", "worst.html"]
    scores = run("evaluate", "out", *arguments, "--json").json
    plain = api.evaluate("out", input_dir="data --validation same", lm="none")
    words = len(" ".join(texts).split())
    against = scores["against"]
    assert scores["wer"] == tuned["wer"] and against["wer"] == plain["wer"] == metric("seq2seq", "metrics/wer")[25]
    assert against["interval"][0] <= against["difference"] == pytest.approx(scores["wer"] - plain["wer"])
    assert plain["substitutions"] + plain["deletions"] + plain["insertions"] == round(plain["wer"] * words)
    rows = [json.loads(line) for line in Path(plain["utterances"]).read_text().splitlines()]
    assert Path("seq2seq/report.html").read_text().count("<audio") >= sum(row["wer"] > 0 for row in rows) > 0
    assert ("<audio" in Path("worst.html").read_text()) == (scores["wer"] > 0)
    assert "cannot be exported as onnx" in refused("export", "out", "graphs", "--format", "onnx")
    assert "--streaming" in refused("infer", "out", files[0], "--chunk-ms", 320)


def test_a_ctc_run_cuts_a_long_recording_writes_subtitles_and_doubts_a_transcript():
    import sherpa_onnx

    files, texts = corpus()
    memorise(f"ctc {SMALL}", 120)
    clips, gap = [decode(each.read_bytes()) for each in files], 1.0
    read = [0, 1, 2, 4, 5, 6, 7]  # and the text lacks 6
    Path("book").mkdir()
    joined([clips[each] for each in read], gap).save("book/book.flac")
    Path("book/book.txt").write_text(" ".join(f"{text.capitalize()}." for text in texts[:6] + texts[7:]), "utf-16")
    command = ["prepare", "book", "cut", "--align", "ctc", "--for", "ctc", "--max-seconds", 8, "--json"]
    problems = {each["kind"]: each["detail"] for each in run(*command).json["problems"]}
    starts = dict(zip(read, np.cumsum([0] + [clips[each].seconds + gap for each in read]), strict=False))
    for row, number in zip(run("show", "cut", "--json").json, [0, 1, 2, 4, 5, 7], strict=True):
        start, end = (int(each) / 1000 for each in row["key"][5:].split("-"))
        assert row["text"] == f"{texts[number].capitalize()}."
        assert abs(start - starts[number]) < 0.3 > abs(end - starts[number] - clips[number].seconds)
    assert texts[3] in problems["text_not_read"].lower()
    assert abs(float(problems["speech_not_in_text"].split()[1]) - starts[6]) < 0.5
    assert "already prepared" in run(*command).err

    run("infer", "ctc", "book/book.flac", files[0], "--format", "srt", "-o", "subtitles")
    (result,) = run("infer", "ctc", files[0], "--format", "json", "--json").json
    (cue,) = read_subtitles(Path("subtitles", files[0].stem + ".srt").read_text(), "")
    (segment,) = result["output"]["segments"]
    assert cue == (segment["start"], segment["end"], texts[0]) and len(segment["words"]) == len(texts[0].split())
    Path("mine.vtt").write_text("WEBVTT")
    assert "--overwrite" in refused("infer", "ctc", files[0], "-o", "mine.vtt")

    done = train(f"transducer {SMALL}", "data --shuffle-words 1 --align ctc --validation same", steps=1)
    assert "8 clips can have their words shuffled" in done.out

    shutil.copytree("in", "backwards")  # the same keys and texts, with other sound
    for file in Path("backwards").glob("*/*.opus"):
        soundfile.write(file, wave_of(file)[::-1], 16_000, "OPUS", format="OGG")
    api.prepare("backwards", "reversed", extract="none", split="validation", val_fraction=0)
    both = {"input_dir": "data --validation clean=same hard=reversed", "against": "ctc", "report": "worst.html"}
    clean, hard = api.evaluate("ctc", **both)["sets"].values()
    assert clean["wer"] == clean["against"]["wer"] < hard["wer"] == hard["against"]["wer"]

    table = Path("in/metadata.csv")
    table.write_text(re.sub(texts[2], texts[5], table.read_text(), count=1, flags=re.IGNORECASE))
    api.prepare("in", "wrong", extract="none")
    doubts = run("check", "wrong", "--recogniser", "ctc", "--json").json["doubtful_transcripts"]
    assert (normalise(doubts[0]["text"]), doubts[0]["heard"]) == (texts[5], texts[2])

    run("export", "ctc", "out", "--format", "onnx")
    for name in ("model", "model.int8"):
        recogniser = sherpa_onnx.OfflineRecognizer.from_zipformer_ctc(f"out/{name}.onnx", "out/tokens.txt")
        assert [in_sherpa(recogniser, wave_of(each)) for each in files] == texts


def test_the_defaults_go_by_the_size_of_the_corpus_and_a_run_keeps_its_averaged_weights():
    from whisper_train.workflows.request import make_request

    corpus(4)
    train(f"ctc {SMALL}", "data --validation same", steps=3)
    checkpoint, model = stored("ctc"), api.load_model("ctc")
    assert torch.equal(model.head.weight, checkpoint["ema"]["head.weight"])
    assert not torch.equal(model.head.weight, checkpoint["state_dict"]["model.head.weight"])
    assert api.evaluate("ctc")["loss"] == pytest.approx(metric("ctc", "val_loss")[3], rel=1e-4)

    def settings(**typed):
        return make_request({"task": "transducer micro", "input_dir": "data", **typed}, None).settings

    assert (settings().optimizer, settings().epochs, settings(optimizer="sgd").optimizer) == ("muon", 100, "sgd")
    with pytest.raises(UserError, match="--ema-decay"):
        settings(ema_weights=True, ema_decay="none")
    record = json.loads(Path("data/dataset.json").read_text())
    record["splits"]["train"]["seconds"] = 100 * 3600
    Path("data/dataset.json").write_text(json.dumps(record))
    assert (settings().optimizer, settings().epochs, settings().ema_decay) == ("adamw", 30, None)


def test_a_tasks_own_options_and_metrics_hold_where_the_commands_have_the_same_names():
    files, _ = corpus(2)
    own = """
def infer(self, input, format: str = "plain", stream: bool = False):
    return f"{format} {stream}"

def score(self, batch, against: int = 1, report: str = ""):
    return [{"reference": each, "hypothesis": report, "wer": (1, 1), "insertions": (against, 2)} for each in batch[3]]

ListenAndSpell.infer, ListenAndSpell.score = infer, score
"""
    Path("own.py").write_text((TASKS / "listen_and_spell.py").read_text() + own)
    train("own.py", "data --validation same", "--monitored-metric", "val_loss", name="run", steps=1)
    assert run("infer", "run", files[0], "--format", "loud", "--stream").out == "loud True\n"
    result = run("evaluate", "run", "--against", 3, "--report", "text", "--json").json
    assert result["insertions"] == 1.5 and "against" not in result and not Path("text").exists()
