"""From a folder of recordings to shards."""

import io
import json
import os
import shutil
import signal
import sys
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch
import webdataset as wds
from helpers import ROOT, demo_corpus, feed_of, read, refused, run, started, wait_until, write_tar

from whisper_train.api import Sources, UserError, describe_columns, prepare
from whisper_train.audio import pauses
from whisper_train.audio.io import decode
from whisper_train.support import remote
from whisper_train.workflows.check.dataset import check
from whisper_train.workflows.prepare.options import Options

MEL = ["--codec", "mel", "--semantic", "mel", "--semantic-codes", 16]


def tars(folder):
    return {path.relative_to(folder): path.read_bytes() for path in Path(folder).rglob("*.tar")}


def tone(rate=16000):
    return 0.5 * np.sin(2 * np.pi * 440 * np.arange(rate) / rate)


def test_lj_speech_becomes_plain_webdataset_with_its_texts_and_its_very_samples(real_speech):
    source = real_speech / "ljspeech"
    report = run("prepare", source, "my data", "--codec", "mel", "--language", "en", "--json")
    assert "stoks: whisper" in report.err or "stoks: taking mel" in report.err
    assert sum(split["samples"] for split in report.json["splits"].values()) == 8 and report.json["languages"] == {
        "en": 8
    }
    texts = {
        f"wavs/{line.split('|')[0]}": line.split("|")[2] for line in (source / "metadata.csv").read_text().splitlines()
    }
    assert {row["key"]: row["text"] for row in run("show", "my data", "--json").json} == texts
    for sample in wds.WebDataset([str(Path("my data/train/audio/000000.tar").absolute())], shardshuffle=False):
        original = source / json.loads(sample["json"])["source_file"]
        assert np.array_equal(soundfile.read(io.BytesIO(sample["flac"]))[0], soundfile.read(original)[0])
    for sample in read(feed_of("my data", ["atoks", "stoks", "spk_emb", "audio"]))[0]:
        seconds = sample["audio"].seconds
        assert sample["atoks"].shape == (4, pytest.approx(75 * seconds, abs=1)) and len(
            sample["stoks"]
        ) == pytest.approx(25 * seconds, abs=1)


def test_fsdd_keeps_its_split_speakers_and_labels(real_speech):
    splits = run("prepare", real_speech / "fsdd", "data", "--extract", "none", "--json").json["splits"]
    assert splits["test"]["samples"] == 300 and splits["train"]["samples"] + splits["validation"]["samples"] == 2700
    (row,) = run("show", "data", "--key", "recordings/7_theo_2", "--json").json
    assert (row["split"], row["text"], row["speaker"]) == ("test", "seven", "theo")
    assert all(each["digit"] == each["__key__"][11] for each in read(feed_of("data", ["digit"], split="test"))[0])
    assert "prepare data data --extract atoks,stoks,spk_emb" in refused("--task", "s2a micro", "--input-dir", "data")


@pytest.mark.parametrize(
    ("rate", "subtype", "signs"),
    [(8000, "PCM_U8", [1]), (96000, "PCM_24", [1, 1]), (44100, "FLOAT", [1, -1]), (48000, "PCM_32", [0, 1])],
)
def test_any_wav_keeps_its_duration_and_level(rate, subtype, signs):
    buffer = io.BytesIO()
    soundfile.write(buffer, np.outer(tone(rate), signs), rate, subtype, format="WAV")
    data = buffer.getvalue()
    place = data.index(b"data") + 4
    for audio in map(
        decode, (data, data[:place] + bytes(4) + data[place + 4 :], data[:place] + b"\xff" * 4 + data[place + 4 :])
    ):
        assert audio.seconds == 1 and audio.wave.max() == pytest.approx(0.5, abs=0.01)


def test_m4a_is_decoded():
    import av

    with av.open("tone.m4a", "w") as container:
        stream = container.add_stream("aac", 16000, layout="mono")
        frame = av.AudioFrame.from_ndarray(tone().astype("f")[None], format="fltp", layout="mono")
        frame.sample_rate = 16000
        container.mux([*stream.encode(frame), *stream.encode(None)])
    audio = decode(Path("tone.m4a").read_bytes())
    assert audio.seconds == pytest.approx(1, abs=0.1) and audio.wave.std() == pytest.approx(0.35, abs=0.03)


def test_what_is_left_out_is_counted_and_listed():
    Path("in").mkdir()
    for name in ("talk.01.wav", "talk.02.wav", "orphan.wav"):
        soundfile.write(f"in/{name}", tone(), 16000)
    Path("in/broken.wav").write_text("not audio")
    Path("in/metadata.csv").write_text(
        "file_name,text,speaker\ntalk.01.wav,a,007\ntalk.02.wav,,007\ntalk.01.wav,c,\nbroken.wav,d,\ngone.wav,e,\n"
    )
    done = run("prepare", "in", "data", "--extract", "none", "--json")
    listed = [json.loads(line)["kind"] for line in Path("data/rejected.jsonl").read_text().splitlines()]
    assert (
        sorted(listed) == ["bad_audio", "duplicate_key", "missing_audio", "missing_row"]
        and "left out 4 items" in done.err
    )
    assert {*listed, "empty_text"} <= {problem["kind"] for problem in done.json["problems"]}
    assert sorted((row["key"], row["speaker"]) for row in run("show", "data", "--json").json) == [
        ("talk%2E01", "007"),
        ("talk%2E02", "007"),
    ]
    Path("in/metadata.csv").write_text("broken|d\n")
    assert (
        "in/broken.wav: it is not audio" in refused("prepare", "in", "nothing", *MEL) and not Path("nothing").exists()
    )
    assert "is not empty" in refused("prepare", "in", "in")


def test_a_killed_prepare_gives_the_same_bytes_and_damage_to_them_is_refused():
    source, flags = demo_corpus("in", count=60, step=6), [*MEL, "--shard-samples", 2]
    with started(["prepare", source, "killed", *flags]) as job:
        wait_until(lambda: len(list(Path("killed/unfinished/done").glob("*.jsonl"))) >= 3)
        os.killpg(job.pid, signal.SIGKILL)
    assert "killed is unfinished" in refused("--task", "s2a micro", "--input-dir", "killed")
    assert "begun with another source or other options" in refused("prepare", source, "killed", *MEL)
    first = min(Path("killed").rglob("atoks/*.tar"), key=os.path.getmtime)
    written = first.stat().st_mtime_ns
    assert "Going on" in run("prepare", source, "killed", *flags).out and first.stat().st_mtime_ns == written
    run("prepare", source, "data", *flags)
    assert (
        tars("killed") == tars("data")
        and Path("killed/dataset.json").read_bytes() == Path("data/dataset.json").read_bytes()
    )
    assert "already prepared" in run("prepare", source, "data", *flags).out
    shard = Path("data/train/stoks/000000.tar")
    whole = shard.read_bytes()
    place = whole.index(b"NUMPY") + 130
    for broken, message in (
        (whole[:place] + bytes([whole[place] ^ 1]) + whole[place + 1 :], "checksum"),
        (whole[:2048], "cut short"),
        (None, "does not exist"),
    ):
        shard.write_bytes(broken) if broken else shard.unlink()
        with pytest.raises(UserError, match=f"{shard} .*{message}"):
            feed_of("data", ["atoks", "stoks"])
        assert any(problem.loses_data for problem in check(Sources(["data"])).problems)
    Path("data/dataset.json").write_text(Path("data/dataset.json").read_text().replace('"version": 1', '"version": 2'))
    with pytest.raises(UserError, match="dataset format 2"):
        feed_of("data")


@pytest.mark.parametrize(
    ("flags", "stored"),
    [
        ({}, "19e0120661d80ccc"),
        ({"align": "ctc", "vocoder": "v", "transcribe": "tiny"}, "a80828529dc06cf9"),
        (
            {"codec": "mel", "semantic": "mel", "semantic_codes": 16, "shard_samples": 3, "part": "1/2"},
            "de1f51c51175e494",
        ),
        ({"for": "t2s", "semantic": "whisper", "semantic_codes": "8", "max_seconds": "30"}, "89a272362afe797c"),
        (
            {"format": "ljspeech", "text_column": "text", "allow_pipe": True, "encoding": "cp1251"}
            | {"split_by": "speaker", "test_fraction": 0.1, "extract": "none", "plan_only": True},
            "198c3ab4ce1380e4",
        ),
    ],
)
def test_options_hash_as_in_the_first_release_so_that_its_unfinished_datasets_go_on(flags, stored):
    assert Options.of(flags).hash == stored


def test_the_function_gives_what_the_command_prints_and_checks_the_same():
    source = demo_corpus("in")
    printed = run("prepare", source, "typed", "--for", "t2s", *MEL, "--val-fraction", 0.3, "--json").json
    flags = {"for_": "t2s", "codec": "mel", "semantic": "mel", "semantic_codes": 16, "val_fraction": 0.3}
    assert not prepare(source, Path("called"), **flags, allow_pipe=False, like=None, plan_only=True)["finished"]
    command = refused("check", "called").partition("whisper_train ")[2].split()
    assert command == ["prepare", "in", "called", "--for", "t2s", *map(str, MEL), "--val-fraction", "0.3"]
    assert prepare(source, "called", **flags) == printed and tars("called") == tars("typed")
    for wrong, message in (
        ({"codecs": "mel"}, "Did you mean --codec?"),
        ({"codec": "encodek"}, "Did you mean encodec?"),
        ({"shard_samples": 1.5}, "a whole number"),
        ({"max_seconds": float("nan")}, "from 2 to 30"),
        ({"extract": ["mel", "f1"]}, "unknown column, f1"),
        ({"extract": "mel", "for_": "t2s"}, "both choose the columns"),
        ({"vocoder": "hifigan"}, "is for the column mel"),
        ({"part": "3/2"}, "as in --part 3/8"),
        ({"encoding": "latin-99"}, "no encoding"),
    ):
        with pytest.raises(UserError, match=message):
            prepare(source, "refused", **wrong)
    assert not Path("refused").exists()


def test_tokens_of_other_codecs_are_refused_and_like_makes_them_the_same():
    run("prepare", demo_corpus("first"), "a", *MEL)
    run("prepare", demo_corpus("second", 1), "b", *MEL)
    with pytest.raises(UserError, match="--like a"):
        describe_columns(Sources(["a", "b"]), ["atoks"])
    train = ["--task", "s2a micro", "--max-steps", 1, "--wandb", "disabled", "--json"]
    base = run(*train, "--input-dir", "a").json["run"]
    assert "atoks made by another model" in refused(*train, "--input-dir", "b", "--load-from", base)
    run("prepare", "second", "c", "--like", base)
    mixed = run(*train, "--input-dir", "a c", "--load-from", base, "--precision", "64-true").json
    assert Path(mixed["run"], "samples/step-000001-generated.wav").exists()


def test_encodec_and_xvector_folders_of_random_weights():
    import transformers as hf

    torch.manual_seed(0)
    encodec = hf.EncodecModel(
        hf.EncodecConfig(num_filters=2, hidden_size=8, codebook_dim=8, num_lstm_layers=1, target_bandwidths=[1.5, 3.0])
    )
    for layer in encodec.quantizer.layers:
        layer.codebook.embed.normal_(0, 0.1)
    encodec.save_pretrained("encodec")
    small = {
        "hidden_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "intermediate_size": 16,
        "conv_dim": [8] * 7,
        "tdnn_dim": [8] * 5,
    }
    hf.WavLMForXVector(hf.WavLMConfig(**small, xvector_output_dim=24)).save_pretrained("xvector")
    hf.Wav2Vec2FeatureExtractor().save_pretrained("xvector")
    source, offline = demo_corpus("in", count=4), {"HF_HUB_OFFLINE": "1", "HF_HOME": "empty"}
    assert (
        "atoks: encodec"
        in run(
            "prepare", source, "data", "--codec-model", "encodec", "--speaker-model", "xvector", "--semantic", "mel"
        ).out
    )
    sample = read(feed_of("data", ["atoks", "spk_emb", "audio"]))[0][0]
    wave = torch.tensor(sample["audio"].resampled(24_000).wave)
    codes = encodec.eval().encode(wave[None, None], bandwidth=3.0).audio_codes[0, 0]
    assert sample["atoks"].shape == codes.shape and np.array_equal(sample["atoks"][:, :-1], codes[:, :-1])
    assert sample["spk_emb"].shape == (24,)
    folder = run("--task", "s2a micro", "--input-dir", "data", "--max-steps", 1, "--wandb", "disabled", "--json").json[
        "run"
    ]
    assert soundfile.info(f"{folder}/samples/step-000001-generated.wav").duration > 0.5
    assert "atoks: taking mel" in run("prepare", source, "auto", "--extract", "atoks", env=offline).err
    assert "encodec_24khz cannot be loaded" in refused("prepare", source, "forced", "--codec", "encodec", env=offline)


def test_parts_give_the_shards_of_one_process_and_training_waits_for_the_last():
    source, flags = demo_corpus("in"), [*MEL, "--shard-samples", 2]
    run("prepare", source, "whole", *flags)
    assert "it will take about" in run("prepare", source, "parts", *flags, "--plan-only").out
    for part in ("1/3", "0/3"):
        assert not run("prepare", source, "parts", *flags, "--part", part, "--json").json["finished"]
        assert "finish it with: python -m whisper_train prepare in parts --codec" in refused("check", "parts")
    assert run("prepare", source, "parts", *flags, "--part", "2/3", "--json").json["splits"]["train"]["samples"] == 7
    assert tars("parts") == tars("whole") and not Path("parts/unfinished").exists()


def test_the_slurm_script_plans_once_and_then_starts_an_array():
    Path("sbatch").write_text(
        "#!/bin/bash\nwhile [[ $1 == --* ]]; do [[ $1 == --array=* ]] && n=${1##*-}; shift; done\n"
        "for i in $(seq ${n:-1}); do SLURM_JOB_ID=7 SLURM_ARRAY_TASK_ID=${n:+$i} SLURM_ARRAY_TASK_COUNT=$n "
        '"$@" >&2 || exit; done; echo 7\n'
    )
    Path("sbatch").chmod(0o755)
    env = {"PATH": f"{Path.cwd()}:{os.environ['PATH']}", "WHISPER_TRAIN_PYTHON": sys.executable}
    done = run(
        2,
        demo_corpus("in"),
        "data",
        "--extract",
        "none",
        "--shard-samples",
        2,
        program=[ROOT / "scripts/cluster/slurm_prepare.sh"],
        env=env,
    )
    assert "Part 1/2 is done" in done.err and len(run("show", "data", "--json").json) == 8


def test_a_new_column_or_new_recordings_do_only_the_new_work():
    run("prepare", demo_corpus("in", count=6), "data", "--for", "t2s", *MEL)
    before = {path: path.stat().st_mtime_ns for path in Path("data").rglob("*.tar")}
    command = refused("--task", "s2a micro", "--input-dir", "data").partition("whisper_train ")[2].split()
    assert command == ["prepare", "data", "data", "--extract", "atoks,spk_emb"]
    run(*command, "--codec", "mel")
    report = run("prepare", demo_corpus("in", count=9), "data", "--json").json
    assert sum(split["samples"] for split in report["splits"].values()) == 9
    assert all(path.stat().st_mtime_ns == time for path, time in before.items()) and len(before) == 4
    run("prepare", "in", "anew", "--like", "data")
    ours, anew = (
        {
            each["__key__"]: each["atoks"].tolist()
            for split in ("train", "validation")
            for each in read(feed_of(name, ["atoks", "stoks"], split=split))[0]
        }
        for name in ("data", "anew")
    )
    assert ours == anew
    assert "already holds stoks, made by another model" in refused("prepare", "in", "data", "--semantic", "whisper")
    clip = min(Path("in").rglob("*.opus"), default=None) or min(Path("in").glob("*/*.*"))
    clip.write_bytes(clip.read_bytes()[:-1] + b"!")
    assert "with other audio, text or labels" in refused("prepare", "in", "data")


def test_shards_get_sidecars_and_their_audio_is_not_copied():
    soundfile.write(buffer := io.BytesIO(), tone(), 16000, format="FLAC")
    members = [
        (f"k{number}.{kind}", value)
        for number in range(30)
        for kind, value in (("flac", buffer.getvalue()), ("json", {"words": "la", "speaker": number % 2}))
    ]
    write_tar("shards/0.tar", [*members, ("bad.flac", b"not audio"), ("bad.json", {"words": "la"})])
    assert "prepare shards DATA --extract atoks" in refused("--task", "s2a micro", "--input-dir", "shards")
    shutil.rmtree("shards/.index")
    report = run("prepare", "shards", "data", *MEL, "--text-column", "words", "--val-fraction", 0.2, "--json").json
    assert (
        sum(split["samples"] for split in report["splits"].values()) == 30
        and report["splits"]["validation"]["samples"] > 2
    )
    assert [each["kind"] for each in report["problems"] if each["loses_data"]] == ["bad_audio"]
    assert not Path("data/train/audio").exists() and os.listdir("shards") == ["0.tar"]
    assert {each["text"] for each in read(feed_of("data", ["stoks", "text", "audio"]))[0]} == {"la"}
    write_tar("shards/1.tar", [("new.flac", buffer.getvalue()), ("new.json", {"words": "la"})])
    run("prepare", "shards", "data", "--text-column", "words")
    assert len(run("show", "data", "--json").json) == 31


def test_source_and_data_may_be_urls(bucket):
    url, client = bucket
    client.put(str(demo_corpus("in")), f"{url}/in", recursive=True)
    words = ["prepare", f"{url}/in", f"{url}/data", *MEL, "--shard-samples", 4]
    assert "--plan-only" in refused(*words, "--part", "1/2")
    for flags in (["--plan-only"], ["--part", "1/2"], ["--part", "2/2"]):
        run(*words, *flags)
    run("prepare", "in", "local", *MEL, "--shard-samples", 4)
    assert client.cat(f"{url}/data/dataset.json") == Path("local/dataset.json").read_bytes()
    feed = feed_of(f"{url}/data", ["atoks", "text"])
    assert feed.exact and len(read(feed)[0]) == 7 and not remote.list_files(f"{url}/data/unfinished")


def test_a_split_by_speaker_shares_none():
    run(
        "prepare",
        demo_corpus("in", count=9),
        "data",
        "--extract",
        "none",
        "--split-by",
        "speaker",
        "--test-fraction",
        0.01,
    )
    pairs = {(row["speaker"], row["split"]) for row in run("show", "data", "--json").json}
    assert len(pairs) == len({speaker for speaker, _ in pairs}) == len({split for _, split in pairs}) == 3


def test_joined_mp3s_are_cut_at_pauses_and_transcribed(real_speech, whisper_tiny):
    files = sorted((real_speech / "untranscribed").glob("*.mp3"))[:5]
    Path("book.mp3").write_bytes(b"".join(path.read_bytes() for path in files))
    seconds = sum(decode(path.read_bytes()).seconds for path in files)
    done = run("prepare", "book.mp3", "data", "--extract", "none", "--transcribe", whisper_tiny, "--json")
    rows = run("show", "data", "--json").json
    assert len(rows) == done.json["model_labelled"] >= 3 and all(
        1 < row["seconds"] < 15 and row["text"] for row in rows
    )
    assert 0.9 * seconds < sum(row["seconds"] for row in rows) < seconds + 1 and "printing" in rows[0]["text"].lower()
    assert done.json["languages"] == {"en": len(rows)} and {row["split"] for row in rows} == {"train"}


def test_text_can_be_filled_in_later(real_speech, whisper_tiny):
    clip = real_speech / "untranscribed/LJ001-0013.mp3"
    assert "--transcribe" in run("prepare", clip, "data", "--extract", "none").out
    assert (
        run("prepare", clip, "data", "--extract", "none", "--transcribe", whisper_tiny, "--json").json["model_labelled"]
        == 1
    )
    assert "operations" in run("show", "data", "--json").json[0]["text"]


@pytest.mark.parametrize("seed", range(20))
def test_pieces_hold_all_speech_and_none_is_too_long(seed):
    rng = np.random.default_rng(seed)
    chances = np.repeat(rng.random(200), rng.geometric(0.02, 200)).astype("f")
    longest, covered = rng.uniform(2, 30), np.zeros(len(chances), bool)
    pieces = pauses.cut(chances, longest)
    for start, end in pieces:
        covered[round(start / pauses.FRAME_SECONDS) : round(end / pauses.FRAME_SECONDS)] = True
    assert covered[chances >= pauses.SPEECH].all() and all(0 < end - start <= longest + 1e-3 for start, end in pieces)
    assert all(one[1] <= other[0] for one, other in pairwise(pieces))
