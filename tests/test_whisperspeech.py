"""WhisperSpeech's files in both directions, with models that its own package made."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch
from helpers import ROOT, demo_corpus, refused, run, train
from torch.nn import functional

from whisper_train.api import Audio, UserError, load_model
from whisper_train.codecs.vocos import Vocos
from whisper_train.columns.spk_emb import SpkEmb
from whisper_train.columns.stoks import Stoks
from whisper_train.families.whisperspeech import files
from whisper_train.families.whisperspeech.files import read_quantizer
from whisper_train.families.whisperspeech.tokens import records_like

HUB = "collabora/whisperspeech:{}.model"


@pytest.fixture(scope="module")
def home(small_whisper, tmp_path_factory):
    pytest.importorskip("whisperspeech", reason="scripts/setup dev installs it")
    folder = tmp_path_factory.mktemp("peers")
    subprocess.run([sys.executable, ROOT / "tests/peer_models.py", small_whisper], cwd=folder, check=True)
    return folder


def found(home, name):
    return str(next(home.glob(f"hub/*/snapshots/*/{name}")))


def assert_same_logits(task, file, ours):
    """The package pads every sample to 30 s, and we do not."""
    torch.manual_seed(0)
    stoks = torch.randint(32, (1, 9))
    with torch.no_grad():
        if task == "s2a":
            from whisperspeech.s2a_delar_mup_wds_mlang import SADelARTransformer, pad_samples

            atoks, speakers = torch.randint(1024, (1, 4, 27)), torch.randn(1, 192)
            (clip,) = pad_samples(stoks_pad_token=32)([{"atoks.npy": atoks[0].numpy(), "stoks.npy": stoks[0].numpy()}])
            theirs = SADelARTransformer.load_model(local_filename=file)
            expected = theirs(clip["in_stoks"][None], clip["in_atoks"][None], speakers)[0][:, :, :30]
            logits = ours(stoks, atoks, speakers)[0]
        else:
            from whisperspeech.t2s_up_wds_mlang_enclm import TSARTransformer

            text, facts = torch.tensor([list("Cześć!".encode())]), (torch.tensor([10]), torch.tensor([14.0]))
            theirs, given = TSARTransformer.load_model(local_filename=file), functional.pad(stoks, (1, 0), value=33)
            padded = functional.pad(text, (1, 549 - text.shape[1]))
            expected = theirs(padded, None, *facts, given, in_stoks_positions=torch.arange(10), loss=None)[0]
            logits = ours(text, *facts, stoks)[0]
    torch.testing.assert_close(logits, expected, atol=1e-4, rtol=0)


def test_its_models_are_read_tuned_spoken_with_and_written_back(home):
    expected, env = torch.load(home / "expected.pt"), {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(home / "hub")}
    clip, whisper = Audio(expected["wave"].numpy(), 16_000), str(next(home.glob("hub/*whisper-medium/snapshots/*")))
    quantizer = Stoks.load(read_quantizer(found(home, "whisper-vq-stoks-medium*")) | {"model": whisper})
    assert quantizer.encode(clip).tolist() == expected["stoks"].tolist() and len(expected["stoks"].unique()) > 3
    ecapa = SpkEmb.load({"kind": "ecapa", "model": str(Path(found(home, "embedding_model*")).parent)})
    assert np.allclose(ecapa.encode(clip), expected["spk_emb"], atol=1e-4)
    vocos = Vocos(str(Path(found(home, "pytorch_model.bin")).parent))
    assert np.allclose(vocos.decode(expected["atoks"]).wave, expected["audio"], atol=1e-5)

    source, like = demo_corpus("in", count=6), ["--like", HUB.format("s2a")]
    (source / "metadata.csv").write_text((source / "metadata.csv").read_text().replace("language", "tongue"))
    nothing = env | {"HF_HUB_CACHE": "empty"}
    assert "cannot be loaded" in refused("prepare", source, "data", "--like", found(home, "s2a.model"), env=nothing)
    made = run("prepare", source, "data", *like, "--language", "fy-NL", env=env).out
    assert all(kind in made for kind in ("atoks: encodec", "stoks: vq", "spk_emb: ecapa"))
    assert "--borrow-language fy=CODE" in refused(
        "--task", "t2s", "--input-dir", "data", "--load-from", found(home, "t2s.model")
    )
    for task, data in (("s2a", "data"), ("t2s", "data --borrow-language fy=nl")):
        assert_same_logits(task, file := found(home, f"{task}.model"), load_model(file))
        train(task, data, "--load-from", file, "--lr0", 1e-3, steps=1, env=env if task == "s2a" else None)
        run("export", f"{task}/last.ckpt", f"{task}.model", "--format", "whisperspeech")
        assert_same_logits(task, f"{task}.model", load_model(f"{task}/last.ckpt"))
    said = run("say", "Hoi.", "--t2s", "t2s", "--s2a", HUB.format("s2a"), "--language", "fy", "-o", "hoi.wav", env=env)
    assert "WhisperSpeech's default speaker" in said.out
    assert soundfile.info("hoi.wav").duration > 0

    spec = torch.load(found(home, "t2s.model"))
    spec["state_dict"]["embeddings.embedding.main.weight"] += 0.1
    torch.save(spec, "other.model")
    flags = ["--task", "t2s", "--input-dir", "data --borrow-language fy=nl", "--load-from", "other.model"]
    assert "stoks made by another model" in refused(*flags)
    assert "different quantisers" in refused("say", "Hi", "--t2s", "other.model", "--s2a", "s2a", "-o", "hi.wav")
    torch.save(spec | {"config": spec["config"] | {"ttoks_len": 200}}, "old.model")
    with pytest.raises(UserError, match="200 text positions"):
        load_model("old.model")


def test_its_newer_models_and_our_quantiser_agree_with_its_code(home, monkeypatch):
    expected = torch.load(home / "expected.pt")
    for name in ("conditioned", "rateless"):
        batch, logits = expected[name]
        torch.testing.assert_close(load_model(found(home, f"{name}.model"))(*batch)[0], logits, atol=1e-4, rtol=0)
    torch.testing.assert_close(*expected["exported"], atol=1e-4, rtol=0)
    assert len(expected["exported"][0][0].unique()) > 8

    monkeypatch.setattr(files, "model_file", lambda repo, name: found(home, name))
    for model, quantizer in (("conditioned", "v3-7lang"), ("s2a", "medium-en+pl")):
        record = records_like(found(home, f"{model}.model"))["stoks"]
        assert record["identity"] == read_quantizer(found(home, f"whisper-vq-stoks-{quantizer}.model"))["identity"]
    assert "v3-7lang" in files.quantizers_for(HUB.format("t2s-v1.95-small-8lang"))[0]

    model = load_model(found(home, "conditioned.model"))
    assert model.voice(None)[[0, -1]].tolist() == pytest.approx([-0.2929, -0.0686])
    monkeypatch.setattr(files.importlib.util, "find_spec", lambda name: None)
    with pytest.raises(UserError, match="no named voices"):
        model.voice(None)
