"""`ctc` and `whisper`, their scores and their exports."""

import json
import re
import shlex
import shutil
from collections import Counter
from itertools import groupby, product
from pathlib import Path

import jiwer
import numpy as np
import pytest
import soundfile
import torch
from helpers import ROOT, TASKS, demo_corpus, metric, refused, run, stored, train

from whisper_train.api import Audio, BadSample, UserError, load_model
from whisper_train.audio.augment import Augmentation
from whisper_train.audio.io import decode, joined
from whisper_train.families.recognition import ctc
from whisper_train.families.recognition.beam import Beam
from whisper_train.families.recognition.units import read_lexicon
from whisper_train.families.whisper.prompts import Prompts, describe_whisper
from whisper_train.families.whisper.windows import Packing
from whisper_train.scoring.error_rates import error_counts, normalise


def prepared(name="data", first=0, count=12, *flags):
    source = demo_corpus(f"{name}-in", first, count, step=25)
    run("prepare", source, name, "--extract", "none", "--val-fraction", 0.4, *flags)
    return source


def files_and_texts(source, split="validation"):
    rows = run("show", "data", "--split", split, "--json").json
    return [next(source.glob(row["key"] + ".*")) for row in rows], [row["text"] for row in rows]


def assert_evaluate_is_jiwer_on_infer(name, source, *ways, flags=()):
    files, texts = files_and_texts(source)
    written = [each["output"] for each in run("infer", name, *files, *flags, "--json").json]
    pair = [[normalise(text) for text in own] for own in (texts, written)]
    for way in ways:
        scores = run("evaluate", name, *way, *flags, "--json").json
        assert (scores["wer"], scores["cer"]) == pytest.approx((jiwer.wer(*pair), jiwer.cer(*pair)))
        assert (scores["samples"], scores["normalizer"]) == (len(files), "basic") and any(written)
    return scores, written


def all_paths(scores):
    for path in product(range(scores.shape[1]), repeat=len(scores)):
        yield path, tuple(unit for unit, _ in groupby(path) if unit), np.exp(scores[range(len(path)), path].sum())


@pytest.mark.parametrize("seed", range(25))
def test_beam_search_and_alignment_equal_exhaustive_search(seed):
    rng = np.random.default_rng(seed)
    scores, chances = np.log(rng.dirichlet(np.ones(rng.integers(2, 5)), rng.integers(1, 6))), Counter()
    for _, text, chance in (paths := list(all_paths(scores))):
        chances[text] += chance
    beam, greedy = (Beam(size, None, merges_repeats=True) for size in (len(chances) + 1, 1))
    for row in scores:
        beam.step(row[None])
        greedy.step(row[None])
    assert beam.best() == chances.most_common(1)[0][0] and list(greedy.best()) == ctc.greedy(scores)
    text, laid = list(chances)[rng.integers(len(chances))], [0] * len(scores)
    for unit, (start, end) in zip(text, ctc.force_align(scores, text), strict=True):
        laid[start:end] = [unit] * (end - start)
    assert tuple(laid) == max((each for each in paths if each[1] == text), key=lambda each: each[2])[0]


@pytest.mark.parametrize(
    ("reference", "hypothesis", "wer"),
    [
        ("किताब पढ़ो।", "कताब पढ़ो", (1, 2)),
        ("كَتَبَ الولد", "كُتُب الولد،", (1, 2)),
        ("น้ำ", "นำ", (1, 4)),
        ("你好世界", "你好 世间", (1, 4)),
        ("", "", (0, 0)),
    ],
)
def test_every_script_keeps_its_marks(reference, hypothesis, wer):
    assert error_counts(reference, hypothesis)["wer"] == wer


def test_ctc_learns_and_its_scores_are_jiwers_on_what_infer_writes():
    source = prepared()
    prepared("other", 3, 4)
    Path("noise").mkdir()
    soundfile.write("noise/hiss.wav", np.random.default_rng(0).normal(size=4000) / 9, 8000)
    data = "data --validation near=data far=other --speed 0.1 --gain-db 3 --noise noise"
    train("ctc micro", data, "--monitored-metric", "metrics/cer/far", "--validate-every-n-steps", 60, steps=120)
    cer = {name: metric("ctc", f"metrics/cer/{name}") for name in ("near", "far")}
    assert metric("ctc", "gap/cer/near")[120] == pytest.approx(cer["near"][120] - cer["far"][120])
    assert stored("ctc", "best.ckpt")["global_step"] == min(cer["far"], key=cer["far"].get)
    assert {"reference", "hypothesis"} <= set(
        json.loads(Path("ctc/samples/step-000120-scores-far.json").read_text())[0]
    )
    assert run("evaluate", "ctc/last.ckpt", "--split", "train", "--json").json["cer"] < 0.5

    ways = [["--input-dir", "data", "--batch-size", size, "--devices", devices] for size, devices in ((16, 1), (1, 2))]
    scores, _ = assert_evaluate_is_jiwer_on_infer("ctc", source, *ways, flags=["--beam-size", 4])
    assert scores["intervals"]["cer"][0] <= scores["cer"] <= scores["intervals"]["cer"][1]
    assert sum(each["samples"] for each in scores["speakers"].values()) == scores["samples"]
    rates = [json.loads(line)["wer"] for line in Path(scores["utterances"]).read_text().splitlines()]
    assert rates == sorted(rates, reverse=True) and len(rates) == scores["samples"]

    (file, *_), (text, *_) = files_and_texts(source, "train")
    joined([clip := decode(file.read_bytes())] * 3, 15).save("long.flac")
    (result,) = run("infer", "ctc/last.ckpt", "long.flac", "--text", " ".join([text] * 3), "--json").json
    assert [each["word"] for each in result["output"]] == normalise(text).split() * 3
    assert [each["start"] // (15 + clip.seconds - 0.1) for each in result["output"]] == [0] * 3 + [1] * 3 + [2] * 3
    model = load_model("ctc/last.ckpt")
    assert " ".join(each["word"] for each in model.infer(file, word_times=True)) == model.infer(file)
    with pytest.raises(UserError, match="cannot be aligned"):
        model.align(clip, text * 30)


def test_ctc_on_pieces_phonemes_and_a_pretrained_encoder():
    import transformers as hf

    source = prepared()
    small = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    hf.Wav2Vec2Model(hf.Wav2Vec2Config(**small, conv_dim=[8] * 7, feat_extract_norm="layer")).save_pretrained("encoder")
    hf.Wav2Vec2FeatureExtractor().save_pretrained("encoder")
    uneven = ["--devices", 2, "--strategy", "fsdp", "--batch-size", 3]  # the convolutions run once for each clip
    train("ctc --encoder encoder --units sentencepiece --pieces 40", "data", *uneven)
    shutil.rmtree("encoder")
    scores, _ = assert_evaluate_is_jiwer_on_infer("ctc", source, ["--batch-size", 3])
    assert metric("ctc", "val_loss")[2] == pytest.approx(scores["loss"], rel=1e-4)

    words = set(normalise((source / "metadata.csv").read_text()).split())
    Path("words.dict").write_text(
        ";;; spelt\n" + "".join(f"{word.upper()}  {' '.join(word.upper())}\n" for word in words)
    )
    train("ctc micro --architecture gru --subsampling 4 --units phonemes", "data --lexicon words.dict", name="gru")
    assert metric("gru", "metrics/per") and not metric("gru", "metrics/wer")
    assert "--architecture gru" in refused("export", "gru", "graphs", "--format", "onnx")

    train("ctc micro", "data", name="letters", steps=1)
    (source / "metadata.csv").write_text((source / "metadata.csv").read_text().replace(" ", " é "))
    run("prepare", source, "accents", "--extract", "none")
    train("ctc", "accents", "--load-from", "letters", "--lr0", 0, name="grown", steps=1)
    old, new = (load_model(name).head.weight for name in ("letters", "grown"))
    assert len(new) > len(old) and torch.equal(new[: len(old)], old)


def test_a_new_recogniser_is_one_short_file_made_of_the_familys_parts():
    task = TASKS / "listen_and_spell.py"
    assert len(task.read_text().splitlines()) < 150
    assert not re.search(r"whisper_train\.(train|cli|tasks)", task.read_text())
    source = prepared()
    train(shlex.quote(str(task)), "data", "--validate-first", name="spell", steps=40)
    assert metric("spell", "val_loss")[40] < metric("spell", "val_loss")[0] and metric("spell", "metrics/cer")
    assert_evaluate_is_jiwer_on_infer("spell/last.ckpt", source, ["--batch-size", 3])


def test_every_built_in_task_is_under_150_lines():
    assert max(len(path.read_text().splitlines()) for path in (ROOT / "whisper_train/tasks").glob("*.py")) < 150


def test_a_lexicon_is_read_as_its_makers_write_it():
    Path("words").write_text("READ  R IY1 D # verb\r\nREAD(2)  R EH1 D\r\n\r\nżółw\t0.99\t0.1\tʐ u w f\r\n", "utf-16")
    assert read_lexicon("words") == {"read": "R IY1 D", "żółw": "ʐ u w f"}
    Path("words").write_text("read,R IY1 D\n")
    with pytest.raises(UserError, match="line 1"):
        read_lexicon("words")


def test_whispers_windows_are_laid_out_as_at_inference(small_whisper):
    prompts = Prompts(describe_whisper(str(small_whisper)))
    rng, info = np.random.default_rng(0), {"language": "en", "borrowed": {"fy": "nl"}}
    packing = Packing(prompts, info, 30, lone=0)

    def utterance(text, language, augmentation=Augmentation()):  # noqa: B008
        sample = {"audio": Audio(np.ones(8000 * 2, "f"), 8000), "text": text, "language": language}
        return packing.utterance(sample, rng, augmentation)

    batch = packing.collate(
        [utterance("Hej", "sv-SE"), utterance("Hoi", "fy"), utterance("då", "Swedish"), utterance("Hi", None, None)]
    )
    given = ["".join(prompts.tokenizer.convert_ids_to_tokens(row.tolist())) for row in batch.inputs]
    assert given[0].startswith("<|startoftranscript|><|sv|><|transcribe|><|0.00|>ĠHej<|2.") and "<|nl|>" in given[1]
    assert given[2].startswith("<|startoftranscript|><|en|><|transcribe|><|notimestamps|>ĠHi<|endoftext|>")
    assert batch.targets[2, :6].tolist() == [batch.inputs[2, 1], -100, -100, batch.inputs[2, 4], prompts.end, -100]
    second = round((batch.inputs[0][batch.inputs[0] > 50364][1].item() - 50364) * 320)
    assert not batch.waves[0, second - 400 : second + 400].any() and batch.waves[0, second + 3600] > 0.5
    for text in ("word " * 450, "<|en|>", ""):
        with pytest.raises(BadSample):
            utterance(text, "en")
    with pytest.raises(UserError, match="--borrow-language gd=CODE"):
        utterance("Halò", "gd")


@pytest.mark.parametrize("method", ["whole", "frozen-encoder", "lora"])
def test_whisper_trains_what_its_method_names_and_exports_it(small_whisper, method):
    import transformers as hf

    source = prepared("data", 0, 5, "--language", "sv-SE")
    shutil.copytree(small_whisper, "base")
    train(f"whisper base --method {method}", "data", "--lr0", 1e-2, "--monitored-metric", "val_loss", steps=4)
    assert (
        list(metric("whisper", "metrics/wer")) == [0, 4]
        and metric("whisper", "val_loss")[4] < metric("whisper", "val_loss")[0]
    )
    run("export", "whisper", "original", "--format", "transformers", "--blend", 1)
    shutil.rmtree("base")
    run("export", "whisper", "out", "--format", "transformers")
    before, original, after = (
        hf.WhisperForConditionalGeneration.from_pretrained(each).state_dict()
        for each in (small_whisper, "original", "out")
    )
    torch.testing.assert_close(original, before)
    moved = {name for name in before if not torch.equal(before[name], after[name])}
    assert ("model.encoder.layers.0.fc1.weight" in moved) == (method != "frozen-encoder")
    assert "model.decoder.layers.0.fc1.weight" in moved and ("proj_out.weight" in moved) == (method != "lora")
    if method != "lora":
        return
    _, written = assert_evaluate_is_jiwer_on_infer("whisper", source, ["--batch-size", 3])
    wave = decode(files_and_texts(source)[0][0].read_bytes()).resampled(16_000).wave
    heard = hf.pipeline("automatic-speech-recognition", "out")(
        wave, generate_kwargs={"max_new_tokens": 16, "num_beams": 1}
    )
    assert heard["text"].strip() and written[0].startswith(heard["text"].strip().rstrip("\ufffd"))
    assert json.loads(Path("out/generation_config.json").read_text())["alignment_heads"]
    assert "out exists" in refused("export", "whisper", "out", "--format", "ctranslate2")
    run("export", "whisper", "fast", "--format", "ctranslate2")
    from faster_whisper import WhisperModel

    segments, facts = WhisperModel("fast").transcribe(
        np.resize(wave, 31 * 16_000), "sv", beam_size=1, temperature=0, max_new_tokens=8
    )
    assert facts.duration == 31 and list(segments)
