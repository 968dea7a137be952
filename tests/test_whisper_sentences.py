"""Whisper on sentences: style, long-form windows, a teacher, subtitles, and whisper.cpp."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import demo_corpus, feed_of, read, refused, run, stored, train

from whisper_train import api
from whisper_train.audio.augment import Augmentation
from whisper_train.audio.io import Audio, decode, joined
from whisper_train.families.whisper import data, style
from whisper_train.families.whisper.labelling import Labels
from whisper_train.families.whisper.prompts import Prompts, describe_whisper
from whisper_train.families.whisper.windows import IGNORED, Packing
from whisper_train.scoring.error_rates import error_counts, normalise


@pytest.mark.parametrize("seed", range(20))
def test_restoring_the_style_never_changes_a_word(seed):
    rng, words = np.random.default_rng(seed), ["I", "it's", "Mark", "mr", "well-known", "3", "Éva", "好", "go"]
    texts = [" ".join(rng.choice(words, rng.integers(0, 6))).upper() for _ in range(3)]
    heard = " ".join(word + rng.choice(["", "", ",", ".", '?"', "..."]) for word in rng.choice(words, 9))
    restored = style.restored(texts, heard, style.Lacks(True, True), style.usual_forms([heard]))
    assert list(map(normalise, restored)) == list(map(normalise, texts))
    assert not any(each[:1].islower() or "GO" in each or '"' in each for each in restored)


def test_a_packed_window_is_like_one_of_a_long_recording(small_whisper):
    Path("talk").mkdir()
    Audio(np.random.default_rng(0).normal(size=16_000 * 60).astype("f") / 9, 16_000).save("talk/talk.wav")
    cues = [(1, 3, "One,"), (3.2, 6, "two,"), (7.2, 10, "three."), (12, 30, "Four."), (32, 50, "Five.")]
    Path("talk/talk.vtt").write_text(
        "WEBVTT\n" + "".join(f"\n00:{a:06.3f} --> 00:{b:06.3f}\n{c}\n" for a, b, c in cues)
    )
    api.prepare("talk", "data", extract="none", val_fraction=0)
    feed = feed_of("data", ("audio", "text", "language", "subtitle_cues"), validation=["unused.tar"])
    as_stored_runs_have = feed_of("data", data.COLUMNS, validation=["unused.tar"])
    assert feed.fingerprint == as_stored_runs_have.fingerprint
    prompts = Prompts(describe_whisper(str(small_whisper)))
    packing, rng = Packing(prompts, {"language": "en", "borrowed": {}}, 30, 0, prompted=1), np.random.default_rng(0)
    one, four, five = sorted(read(feed)[0], key=lambda sample: sample["__key__"])
    batch = packing.collate([packing.utterance(each, rng, Augmentation()) for each in (four, one, five)])
    given = [
        "".join(prompts.tokenizer.convert_ids_to_tokens(row.tolist())).partition("<|endoftext|>")[0]
        for row in batch.inputs
    ]
    start = "<|startoftranscript|><|en|><|transcribe|><|0.00|>"
    assert given[1] == f"<|startofprev|>ĠFour.{start}ĠFive.<|18.00|><|18.00|>" and batch.waves[1, -100:].all()
    assert batch.targets[1, :4].tolist() == [IGNORED] * 3 + [prompts.prefix("en", True)[1]]
    assert given[0].startswith(f"<|startofprev|>ĠOne,Ġtwo,Ġthree.{start}ĠFour.")
    times = [round((each - 50364) * 0.02, 2) for each in batch.inputs[0].tolist() if each >= 50364]
    assert times[1] == times[2] and times[3] == times[4] and times[7] == times[8]
    assert np.subtract(times[3:8], times[7] - 9) == pytest.approx([2.1, 2.1, 5, 6.2, 9], abs=0.03)


def test_the_real_whisper_lends_its_style_gives_subtitles_and_runs_in_whisper_cpp(whisper_tiny, real_speech):
    from pywhispercpp.model import Model

    Path("in").mkdir()
    files = [shutil.copy(each, "in") for each in sorted((real_speech / "ljspeech/wavs").iterdir())[1::6]]
    texts = ["IN BEING COMPARATIVELY MODERN", "HAS NEVER BEEN SURPASSED"]
    for file, text in zip(files, texts, strict=True):
        Path(file).with_suffix(".txt").write_text(text)
    api.prepare("in", "data", extract="none", language="en", val_fraction=0.5)
    flags = ["--lr0", 0, "--no-validate-first", "--score-samples", 0, "--monitored-metric", "val_loss"]
    task = "whisper tiny --method lora --lora-rank 1"
    assert "lacks case and punctuation" in train(task, "data --style restore", *flags, steps=1).out
    (label,) = Labels(api.Sources(["data"]), "train", stored("whisper")["info"]).by_key.values()
    assert label.text in [f"{text.capitalize()}." for text in texts]

    clips = [decode(Path(each).read_bytes()) for each in files]
    (both := joined(clips, 2)).save("both.wav")
    (result,) = run("infer", "whisper", "both.wav", "--format", "json", "--json").json
    first, last = result["output"]["segments"]
    assert normalise(result["output"]["text"]) == normalise(" ".join(texts))
    assert clips[0].seconds - 0.5 < first["end"] <= last["start"] < clips[0].seconds + 2.5
    run("export", "whisper", "tiny.bin", "--format", "ggml")
    heard = Model("tiny.bin", n_threads=1).transcribe(both.resampled(16_000).wave, language="en")
    assert error_counts(" ".join(texts), " ".join(each.text for each in heard))["wer"][0] <= 1


def test_a_student_has_two_of_its_teachers_layers_and_trains_on_its_transcripts(small_whisper):
    import transformers as hf

    shutil.copytree(small_whisper, "teacher")
    torch.manual_seed(0)
    teacher = hf.WhisperForConditionalGeneration(hf.WhisperConfig.from_pretrained("teacher", decoder_layers=3))
    teacher.generation_config = hf.GenerationConfig.from_pretrained("teacher")
    teacher.save_pretrained("teacher")
    api.prepare(demo_corpus("in", 0, 5, step=25), "data", extract="none", language="en", val_fraction=0.3)
    command = ["--task", "whisper --teacher teacher", "--input-dir", "data"]
    assert "none of the teacher's" in refused(*command)  # whose weights are random

    (cached,) = Path("cache/labels").glob("*.jsonl")
    rows = [json.loads(line) for line in cached.read_text().splitlines()[:-1]]
    rows = [row | {"heard": row["texts"][0]} for row in rows[:-1]]
    cached.write_text("".join(json.dumps(row) + "\n" for row in rows) + '{"keys": ["cut sh')  # as a kill leaves it
    flags = ["--freeze", "whisper.model.decoder.layers.1", "--score-samples", 0, "--monitored-metric", "val_loss"]
    done = train("whisper --teacher teacher", "data", *flags)
    assert f"{len(rows)} of the teacher's {len(rows) + 1} transcripts are used" in done.out
    assert '"losses/teacher"' in Path("whisper/metrics.jsonl").read_text()

    Path("in/metadata.csv").unlink()
    api.prepare("in", "unwritten", extract="none", language="en", val_fraction=0.3)
    assert "the teacher's transcript" in refused(
        "evaluate", "whisper", "--input-dir", "unwritten", "--split", "train", "--limit", 2
    )

    api.export("whisper", "out", format="transformers")
    student = hf.WhisperForConditionalGeneration.from_pretrained("out").model
    first, last = (each.fc1.weight for each in student.decoder.layers)
    assert torch.equal(last, teacher.model.decoder.layers[2].fc1.weight)
    assert 0 < (first - teacher.model.decoder.layers[0].fc1.weight).abs().max() < 1e-3
    torch.testing.assert_close(student.encoder.state_dict(), teacher.model.encoder.state_dict())
    api.export("whisper", "ours")
    assert not any("teacher" in name for name in api.load_model("ours").state_dict())
