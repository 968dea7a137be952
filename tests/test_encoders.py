"""`pretrain` and `probe`."""

import fcntl
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import demo_corpus, metric, refused, run, stored, train
from PIL import Image

from whisper_train.api import UserError
from whisper_train.families.encoders.upstreams import Upstream, describe_upstream
from whisper_train.scoring.verification import all_trials, read_trials

UPSTREAM = """
import torch

class Loudness(torch.nn.Module):
    def features(self, audio):
        with open("calls", "a") as file:
            file.write(".")
        return torch.tensor(audio.wave[: len(audio.wave) // 320 * 320]).view(1, -1, 4, 80).std(dim=3).expand(2, -1, -1)

def make_upstream():
    return Loudness()
"""
HEAD = """
import torch

class First(torch.nn.Linear):
    def forward(self, x, real):
        return super().forward(x[:, 5])

def make_head(width, outputs):
    return First(width, outputs)
"""


@pytest.fixture
def clips():
    source = demo_corpus("in", count=18, step=20)
    run("prepare", source, "data", "--extract", "none", "--val-fraction", 0.4)
    return sorted(source.glob("*/*.*"))


def small_encoder(kind="Wav2Vec2"):
    import transformers as hf

    small = {"hidden_size": 16, "num_hidden_layers": 3, "num_attention_heads": 2, "intermediate_size": 16}
    getattr(hf, f"{kind}Model")(getattr(hf, f"{kind}Config")(**small, conv_dim=[8] * 7)).save_pretrained("encoder")
    hf.Wav2Vec2FeatureExtractor().save_pretrained("encoder")
    return "encoder"


def assert_padding_changes_nothing(name):
    upstream, waves = Upstream(describe_upstream(str(name)), pretrained=True), torch.randn(2, 9000) / 9
    waves[1, 4100:] = 0
    with torch.no_grad():
        both, frames = upstream(waves, torch.tensor([9000, 4100]))
        alone = upstream(waves[1:, :4100], torch.tensor([4100]))[0]
    torch.testing.assert_close(both[1:, :, : frames[1]], alone, atol=1e-4, rtol=1e-4)
    return upstream


@pytest.mark.parametrize("kind", ["Wav2Vec2", "Hubert", "WavLM"])
def test_a_raw_audio_encoder_gives_its_own_hidden_states_whatever_pads_it(kind):
    import transformers as hf

    upstream, wave = assert_padding_changes_nothing(small_encoder(kind)), torch.randn(1, 4000)
    inputs = hf.Wav2Vec2FeatureExtractor()(wave.numpy(), sampling_rate=16_000, return_tensors="pt")
    expected = hf.AutoModel.from_pretrained("encoder")(**inputs, output_hidden_states=True).hidden_states
    torch.testing.assert_close(upstream(wave, torch.tensor([4000]))[0], torch.stack(expected, 1), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("objective", ["mockingjay", "tera", "apc", "distil"])
def test_each_objective_learns_draws_and_serves_a_probe(clips, objective):
    teacher = f"--teacher {small_encoder()}" if objective == "distil" else ""
    train(
        f"pretrain {objective} --size micro {teacher}",
        "data --crop-seconds 0.5",
        "--validate-first",
        "--lr0",
        3e-3,
        steps=15,
    )
    assert metric("pretrain", "val_loss")[15] < metric("pretrain", "val_loss")[0]
    assert np.asarray(Image.open("pretrain/samples/step-000015-reconstruction.png")).std() > 10
    shutil.rmtree("encoder", ignore_errors=True)
    width = assert_padding_changes_nothing("pretrain").width
    if objective in ("tera", "distil"):
        run("infer", "pretrain", clips[0], "-o", "features.npy")
        assert np.load("features.npy").shape[1] == width
        train("probe pretrain --label speaker", "data")
        shutil.rmtree("pretrain")
        assert run("infer", "probe", clips[0]).out.strip() in {clip.parent.name for clip in clips}


def test_the_cache_is_computed_once_is_never_stale_and_changes_nothing(clips):
    Path("loud.py").write_text(UPSTREAM)
    Path("first.py").write_text(HEAD)

    def calls(name, data="data", **options):
        Path("calls").write_text("")
        done = train("probe loud.py --head first.py --label speaker", data, name=name, steps=6, **options)
        return len(Path("calls").read_text()) - 2, done.out  # twice it is only measured

    def features():
        return list(Path("cache/features").glob("*/*.tar"))

    count, said = calls("first")
    assert (
        count == 18 and "about 24 kB" in said and calls("again")[0] == 0 and calls("without", "data --no-cache")[0] > 18
    )
    assert metric("first", "train_loss") == metric("without", "train_loss") == metric("again", "train_loss")
    assert metric("first", "metrics/layer_1") and Path("first/samples/step-000006-layers.png").exists()
    assert "since the audio is augmented" in calls("augmented", "data --gain-db 3")[1]
    sidecar = max(Path("cache/features").glob("*/*.tar"), key=lambda path: path.stat().st_size)
    sidecar.write_bytes(sidecar.read_bytes().replace(b"<f2", b">f2"))
    assert "makes it anew" in refused("--config", "first", "--run-name", "damaged") and 0 < calls("mended")[0] < 18
    old, size = set(features()), 1.1 * sum(map(os.path.getsize, features()))
    Path("loud.py").write_text(UPSTREAM.replace("std(", "amin("))
    bounded = {"env": {"WHISPER_TRAIN_CACHE_GB": str(size / 1e9)}}
    with open(min(old).with_name("in-use.lock")) as held:  # as by a run that is still at work
        fcntl.flock(held, fcntl.LOCK_SH)
        assert "the cache has room for" in calls("crowded", **bounded)[1] and set(features()) == old
    assert calls("evicting", **bounded)[0] == 18 and old - set(features())
    Path("loud.py").write_text(UPSTREAM.replace("std(", "amax("))
    with open("settings.ini", "a") as file:
        file.write("[site]\ncache_gb = 0\n")
    assert "the cache has room for" in calls("changed")[1] and metric("changed", "train_loss") != metric(
        "first", "train_loss"
    )


def test_heads_recognise_verify_and_meet_unseen_classes(clips, small_whisper):
    upstream = assert_padding_changes_nothing(small_whisper)
    train(
        f"probe {small_whisper} --head ctc --layer 1 --layer-norm --upstream-lr-scale 0.1",
        "data",
        "--tunables",
        "--time-masks 2",
    )
    assert not torch.equal(
        stored("probe")["state_dict"]["model.upstream.network.conv1.weight"], upstream.network.conv1.weight
    )
    assert metric("probe", "metrics/wer") and metric("probe", "lr-AdamW/x0.1")

    run("prepare", demo_corpus("more", count=40, step=9), "pairs", "--extract", "none", "--val-fraction", 0.4)
    train("probe fbank --head verify", "pairs", name="verify", steps=30)
    rows = run("show", "pairs", "--split", "validation", "--json").json
    Path("trials.txt").write_text(
        "".join(
            f"{int(same)} {rows[a]['key']}.wav {rows[b]['key']}.wav\n"
            for a, b, same in zip(*all_trials([row["speaker"] for row in rows]), strict=True)
        )
    )
    assert (
        run("evaluate", "verify", "--trials", "trials.txt", "--json").json["eer"]
        == metric("verify", "metrics/eer")[30]
        < 0.3
    )

    run(
        "prepare",
        "in",
        "apart",
        "--extract",
        "none",
        "--split-by",
        "speaker",
        "--test-fraction",
        0.01,
        "--val-fraction",
        0,
    )
    train("probe fbank --label speaker", "apart", name="closed")
    done = run("evaluate", "closed", "--json")
    assert done.json["accuracy"] == 0 and done.json["samples"] > 3 and "count as wrong" in done.err
    assert json.loads(Path(done.json["utterances"]).read_text().splitlines()[0])["hypothesis"]
    message = refused("--task", "probe fbank --label speakr", "--input-dir", "data")
    assert "has no speakr" in message and "speaker" in message
    assert "Choose from 0 to 1" in refused(
        "--task", f"probe {small_whisper} --head ctc --layer 2", "--input-dir", "data"
    )


def test_trials_are_read_in_either_order_and_a_missing_clip_is_named():
    Path("trials").write_text("1 id1\\a.WAV id1/b.wav\r\n\r\nb id2/a nontarget\r\n")
    keys = ["wav/id1/a", "wav/id1/b", "wav/id2/a"]
    assert [each.tolist() for each in read_trials("trials", keys)] == [[0, 1], [1, 2], [True, False]]
    with pytest.raises(UserError, match="line 3: id2/a is not among"):
        read_trials("trials", keys[:2])
