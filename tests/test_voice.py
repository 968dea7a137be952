"""From recordings to a voice, and all that is then done with it."""

import json
import re
import shutil
import signal
import subprocess
import sys
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch
from helpers import demo_corpus, feed_of, lines, metric, read, refused, run, started, stored, train, wait_until
from test_manual import commands

from whisper_train.api import Audio, UserError, Voice, load_model
from whisper_train.audio.io import decode
from whisper_train.families.voice.chains import NEVER, best_paths, shares
from whisper_train.families.voice.reader import Reader
from whisper_train.text.front_end import GAPS, TextFrontEnd, units_of
from whisper_train.workflows.voice.preparing import prepare_voice

TONES = {"a": 300, "b": 900, "c": 2500, " ": 0}
PARAGRAPH = "On 3 May 2021 he paid $12.50. " + "Six happy monkeys and " * 30 + "one horse?"


def wave_in(path):
    return decode(Path(path).read_bytes()).wave


def test_a_voice_is_stopped_resumed_heard_scored_exported_and_adapted():
    manual = list(commands("docs/voice.md"))
    assert list(commands("README.md"))[:2] == manual[:2]
    make, hello, evaluate, export, adapt = ([{"anna": "my voice"}.get(each, each) for each in own] for own in manual)
    demo_corpus("my-recordings", count=30, step=11)
    words = [*make[:-2], "--max-steps", 24, "--val-fraction", 0.1]
    with started(words) as job:
        wait_until(lambda: lines("my voice/acoustic/metrics.jsonl"))
        assert "is being made by another command" in refused(*words)
        job.send_signal(signal.SIGTERM)
        assert job.wait() == 143 and "The same command goes on" in Path("job.log").read_text()
    assert "Finish it with: python -m whisper_train voice" in refused(*hello)
    assert "was begun with another --language" in refused(*words, "--language", "de")
    (table := Path("my-recordings/metadata.csv")).write_text(table.read_text().replace(" horses", " cows", 1))
    resumed = run(*words, "--json")
    assert "goes on with its data as it was prepared" in resumed.err
    result = resumed.json
    assert result["voice"] == "my voice" and sorted(result["speakers"]) == ["cori", "john", "ljspeech"]
    assert "Resuming from step" in Path("my voice/acoustic/train.log").read_text()
    assert all(list(metric(f"my voice/{task}", "val_loss")) == [24] for task in ("variance", "acoustic", "vocoder"))
    held_out = len(read(feed_of("my voice/data", ["f0"], split="validation"))[0])
    assert Path(result["samples"]).read_text().count("<audio") == 3 * held_out

    say = "say", PARAGRAPH + " ж", "--voice", "my voice", "--speaker", "john", "--seed", 1
    said = run(*say, "-o", "a.wav", "--json")
    assert "never seen" in said.err and "'ж'" in said.err and said.json["seconds"] > 20
    assert "Did you mean john?" in refused(*say, "--speaker", "jon", "-o", "no.wav")
    assert "--cps does not go with --voice" in refused(*say, "--cps", 9, "-o", "no.wav")
    assert "is three models" in refused("infer", "my voice", "a.wav")
    voice = Voice("my voice")
    plain, fast, other = (
        voice.say("Six horses.", *each[:1], speed=each[1], seed=1) for each in [("john", 1), ("john", 2), ("cori", 1)]
    )
    assert fast.seconds == pytest.approx(plain.seconds / 2, rel=0.05) and not np.array_equal(plain.wave, other.wave)

    train("ctc micro", "my voice/data", steps=1)
    scores = run(*evaluate, "--recogniser", "ctc", "--limit", 2, "--json").json
    assert scores["cer"] > 0.5 and 0.7 < scores["stoi_vocoder"] < 1 and 0.7 < scores["stoi_default_vocoder"] < 1
    assert scores["dnsmos"] < scores["dnsmos_real"] and len(lines(scores["utterances"])) == scores["samples"]

    run(*export)
    Path("anna-onnx").rename("onnx")
    alone = "import runpy, sys; sys.modules.update(torch=None, whisper_train=None, babel=None); sys.path[0] = 'onnx';"
    alone += (
        "runpy.run_path('onnx/speak.py', run_name='__main__'); assert 'onnx' in sys.modules['unicode_rbnf'].__file__"
    )
    subprocess.run([sys.executable, "-c", alone, say[1], "b.wav", "--speaker", "john", "--seed", "1"], check=True)
    assert np.std(wave_in("b.wav") - wave_in("a.wav")) < 0.02 * np.std(wave_in("a.wav"))
    assert not any(b"/whisper_train/" in each.read_bytes() for each in Path("onnx").glob("*.onnx"))

    run("export", "my voice", "shipped")
    shutil.rmtree("my voice")
    Path("shipped").rename("my voice")
    assert np.array_equal(Voice("my voice").say("Six horses.", "john", seed=1).wave, plain.wave)
    table = demo_corpus("new-recordings", first=3, count=6) / "metadata.csv"
    table.write_text(re.sub(r",(john|cori|ljspeech),", ",zoe,", table.read_text()))
    assert run(*adapt[:-2], "--max-steps", 1, "--json").json["speakers"][0] == "zoe"
    old, new = Voice("my voice").acoustic, Voice("bob").acoustic
    assert new.info["speakers"] == [*old.info["speakers"], "zoe"]
    assert torch.allclose(new.out.weight, old.out.weight, atol=1e-2) and old.out.weight.abs().max() > 1e-2


def test_a_refused_voice_leaves_nothing_and_its_remedy_works():
    table = demo_corpus("in", count=4) / "metadata.csv"
    table.write_text("file_name,text\n" + "".join(f"{row.partition(',')[0]},Take 5.\n" for row in lines(table)[1:]))
    assert "give --language" in refused("voice", "in", "mine") and not Path("mine").exists()
    assert "is not a voice: it holds" in refused("voice", "in", "in").replace("not empty, and is ", "")
    assert "both set the length" in refused("voice", "in", "mine", "--minutes", 5, "--max-steps", 5)
    assert "has no voice.json" in refused("voice", "in", "mine", "--load-from", "in")
    assert "finds no such device" in refused(
        "voice", "in", "mine", "--accelerator", "cuda", env={"CUDA_VISIBLE_DEVICES": ""}
    )
    run("prepare", "in", "data", "--for", "acoustic", "--language", "en")
    units = read(feed_of("data", ["phonemes"]))[0][0]["phonemes"]
    assert units == "<start> t a k e <space> f i v e <stop>"


def test_held_out_clips_of_other_speakers_are_refused_before_training():
    tone_corpus("in", np.random.default_rng(0), 12)
    table = Path("in/metadata.csv")
    rows = [f"{row},{'bob,dev' if number > 9 else 'ann,train'}" for number, row in enumerate(lines(table)[1:])]
    table.write_text("\n".join(["file_name,text,speaker,split", *rows]))
    said = refused("voice", "in", "mine")
    assert "no training clip has the speaker bob" in said and "--splits dev=train" in said and not Path("mine").exists()
    prepare_voice("in", "data", {"splits": "dev=train"}, "", {})
    assert {each["speaker"] for each in read(feed_of("data", ["speaker"]))[0]} == {"ann", "bob"}


def test_a_table_that_has_slipped_by_a_row_is_reported():
    tone_corpus("in", np.random.default_rng(0), 60)
    table = Path("in/metadata.csv")
    header, *rows = (row.split(",", 1) for row in lines(table))
    table.write_text("\n".join(map(",".join, [header, *((a[0], b[1]) for a, b in pairwise(rows))])))
    assert "most may be wrong" in run("prepare", "in", "slipped", "--extract", "durations").text


def tone_corpus(folder, rng, count):
    """Each letter is a tone, and some spaces are pauses. Gives the time at which each unit ends, by key."""
    Path(folder).mkdir()
    rows, ends = ["file_name,text"], {}
    for number in range(count):
        text = " ".join(rng.choice(["abc", "acb", "ab", "ac"], 4))
        seconds = [0.2, *(rng.choice([0, 0.3]) if each == " " else rng.uniform(0.08, 0.2) for each in text), 0.2]
        hertz = np.repeat([TONES[each] for each in f" {text} "], (np.array(seconds) * 16_000).astype(int))
        wave = np.sin(2 * np.pi * np.cumsum(hertz) / 16_000) * (hertz > 0) / 2 + 0.002 * rng.standard_normal(len(hertz))
        soundfile.write(f"{folder}/{number}.wav", wave, 16_000)
        rows.append(f"{number}.wav,{text}")
        ends[str(number)] = np.cumsum(seconds)
    Path(folder, "metadata.csv").write_text("\n".join(rows) + "\n")
    return ends


def test_the_aligner_finds_boundaries_and_unmarked_pauses_and_names_wrong_transcripts():
    ends, table = tone_corpus("in", np.random.default_rng(0), 40), Path("in/metadata.csv")
    text = re.sub(r"\n7\.wav,.*", "\n7.wav,bcb cbc bcb cbc", table.read_text())
    table.write_text(re.sub(r"\n9\.wav,.*", "\n9.wav," + "abc " * 90, text))
    run("prepare", "in", "data", "--extract", "none")
    assert "most may be wrong" not in run("prepare", "data", "data", "--extract", "durations").text
    faults = {row["where"].rpartition(" ")[2]: row["detail"] for row in map(json.loads, lines("data/rejected.jsonl"))}
    assert set(faults) == {"7", "9"} and "aligns badly near" in faults["7"] and "too short" in faults["9"]
    timed = [each for each in read(feed_of("data", ["durations"]))[0] if each["durations"].size]
    errors = np.concatenate([each["durations"].cumsum() * 256 / 22_050 - ends[each["__key__"]] for each in timed])
    assert len(timed) > 30 and (abs(errors) < 0.04).mean() > 0.9

    Path("words.txt").write_text("abc A B C\nacb A C B\nab A B\nac A C\nbcb B C B\ncbc C B C\n")
    assert "made without that --lexicon" in refused(
        "prepare", "data", "data", "--extract", "durations", "--lexicon", "words.txt"
    )
    run("prepare", "data", "spelt", "--extract", "durations", "--lexicon", "words.txt")
    timed = [each for each in read(feed_of("spelt", ["phonemes", "durations"]))[0] if each["durations"].size]
    assert {name for each in timed for name in each["phonemes"].split()} - GAPS == {"A", "B", "C"}
    Path("more.txt").write_text("AB. = ab\n")
    run("prepare", "data", "alike", "--extract", "durations", "--like", "spelt", "--abbreviations", "more.txt")
    assert any(" A " in each["phonemes"] for each in read(feed_of("alike", ["phonemes"]))[0])
    Path("words.txt").write_text("ab B A\n")
    edited = refused("prepare", "data", "spelt", "--extract", "durations", "--lexicon", "words.txt")
    assert "before words.txt was edited" in edited


@pytest.mark.parametrize("seed", range(10))
def test_the_paths_agree_with_a_list_of_all_of_them(seed):
    def every_path(frames, costs, state=-1):
        for following in range(max(0, state), min(state + 3, len(costs) + (not frames))):
            cost = float(costs[state + 1]) if following == state + 2 else 0
            if frames:
                yield from (
                    ([following, *rest], cost + more) for rest, more in every_path(frames - 1, costs, following)
                )
            elif following == len(costs):
                yield [], cost

    torch.manual_seed(seed)
    scores = [torch.randn(frames, states) for frames, states in ((5, 4), (3, 3), (6, 2))]
    costs = [torch.where(torch.rand(each.shape[1]) < 0.5, -torch.rand(each.shape[1]), NEVER) for each in scores]
    for own, cost, share, best in zip(scores, costs, shares(scores, costs), best_paths(scores, costs), strict=True):
        paths, totals = zip(
            *((path, total + own[range(len(own)), path].sum()) for path, total in every_path(len(own), cost)),
            strict=True,
        )
        chances, visits = torch.stack(totals).softmax(dim=0), torch.eye(len(cost))[torch.tensor(paths)]
        assert best.tolist() == paths[chances.argmax()]
        assert torch.allclose(share, (chances[:, None, None] * visits).sum(dim=0), atol=1e-4)


@pytest.mark.parametrize("speed", [0.25, 1, 4])
def test_every_letter_of_a_long_text_is_sounded_once_and_in_order(speed):
    front_end, rng, sounded = TextFrontEnd.create("en"), np.random.default_rng(0), []
    names = sorted({*units_of(front_end.words(PARAGRAPH)), *GAPS})

    def sound(units, durations, speaker, band_noise, sample_noise):
        sounded.extend(names[unit - 1] for unit, frames in zip(units[0], durations[0], strict=True) if frames)
        assert units.shape[1] <= 100 and band_noise.shape[1] == durations.sum()
        return sample_noise

    about = {"phonemes": names, "speakers": ["ann"], "usual_speaker": "ann", "front_ends": {"en": front_end.record()}}
    about |= {
        "usual_language": "en",
        "tags_language": False,
        "most_units": 1,
        "sample_rate": 800,
        "hop": 10,
        "bands": 1,
    }
    reader = Reader(about, lambda units, _: (rng.normal(size=units.shape), rng.exponential(2, units.shape)), sound)
    for words in reader.sentences(PARAGRAPH)[0]:
        reader.speak(words, rng, speed=speed)
    spelt = "onthethirdofmaytwentytwentyonehepaidtwelvedollarsfiftycents" + "sixhappymonkeysand" * 30 + "onehorse"
    assert "".join(name for name in sounded if name not in GAPS) == spelt
    with pytest.raises(UserError, match="not trained on the language de"):
        reader.sentences("Hallo", "de")


def test_a_vocoder_learns_in_two_phases_and_from_an_acoustic_models_frames():
    run("prepare", demo_corpus("in", count=6), "data", "--for", "acoustic")
    train("acoustic micro --architecture speech", "data", steps=1)
    flags = "--tunables", "--adversarial-from 3", "--log-every-n-steps", 1, "--validate-first", "--batch-size", 2
    train("vocoder micro", "data", *flags, steps=4)
    assert list(metric("vocoder", "losses/generator/spectral")) == [1, 2, 3, 4]
    assert (
        list(metric("vocoder", "losses/critics")) == list(metric("vocoder", "losses/generator/adversarial")) == [3, 4]
    )
    train("vocoder", "data --acoustic acoustic", "--load-from", "vocoder", name="tuned", steps=1)
    assert metric("tuned", "val_loss")[0] != min(metric("vocoder", "val_loss").values())
    assert any(name.startswith("model.critics") for name in stored("vocoder")["state_dict"])
    model, clip = load_model("vocoder"), decode(next(Path("in").glob("*/*")).read_bytes())
    copy = model.round_trip(clip)
    assert not list(model.critics.parameters()) and copy.seconds == pytest.approx(clip.seconds, abs=0.02)
    assert 0.5 < copy.wave.std() / clip.wave.std() < 2
    assert isinstance(model.infer(clip), Audio)
    assert "is a model of vocoder, not of acoustic" in refused(
        "--task", "vocoder micro", "--input-dir", "data --acoustic vocoder"
    )
