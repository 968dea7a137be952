"""Mimi's tokens, the depth transformer and voice prompts, from recordings to streamed speech."""

import io
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import soundfile
import torch
from helpers import PROGRAM, ROOT, demo_corpus, feed_of, metric, read, refused, run, train

from whisper_train import api
from whisper_train.codecs.mimi import MIMI, Mimi
from whisper_train.families.whisperspeech import delay
from whisper_train.families.whisperspeech.voice_prompts import Prompt
from whisper_train.nn.pretrained import Unavailable
from whisper_train.nn.sampling import Sampling
from whisper_train.scoring.quality import stoi
from whisper_train.tasks import s2a

sys.path.append(str(ROOT / "nbs"))
from _examples import save_small_mimi


def test_recordings_become_streamed_speech_in_the_voice_of_a_clip(small_whisper):
    save_small_mimi("mimi")
    source, mimi = demo_corpus("in", count=9), ["--codec", "mimi", "--codec-model", "mimi", "--semantic", "mimi"]
    made = run("prepare", source, "data", *mimi, "--codebooks", 3, "--extract", "atoks,stoks").out
    assert made.count("mimi), pretrained") == 2
    for sample in read(feed_of("data", ["atoks", "stoks", "audio"]))[0]:
        assert sample["atoks"].shape == (3, np.ceil(12.5 * sample["audio"].seconds))
        assert np.array_equal(sample["atoks"][0], sample["stoks"])
    with pytest.raises(api.UserError, match="made by another model"):
        api.prepare("data", "data", codec="mimi", codebooks=4)

    train("s2a micro --depth 1 --heads 1 --prompt-seconds 0.5", "data")
    train("t2s micro --heads 1 --frozen-embeddings", "data")
    assert metric("s2a", "metrics/acc_2") and not metric("s2a", "metrics/acc_0")
    generated, reference = (soundfile.info(each).duration for each in sorted(Path("s2a/samples").glob("*.wav")))
    assert generated == reference > 1
    scores = api.evaluate("t2s", s2a="s2a", recogniser=small_whisper)
    assert scores["generated"] == 1 and {"cer", "cer_round_trip", "speaker_similarity"} <= set(scores)
    with pytest.raises(api.UserError, match="no model for Mimi's"):
        api.export("s2a", "s2a.model", format="whisperspeech")

    run("prepare", "data", "data", "--extract", "spk_emb")
    train("s2a micro --depth 1 --heads 1 --pattern mean", "data", name="mean", steps=8)
    losses = list(metric("mean", "train_loss").values())
    assert losses[-1] < losses[0]
    mean, tokens = api.load_model("mean"), [torch.arange(9)]
    said = [mean.speak(tokens, [mean.voice(None)], Sampling(0.7, seed=seed))[0].wave for seed in (1, 2)]
    assert np.array_equal(*said) and len(said[0]) == 9 * 1920
    assert "no voice prompts" in train("s2a micro --pattern mean --prompt-seconds 1", "data", name="no", code=2).err

    api.export("s2a", "shipped")
    voice, clip = api.Synthesizer("t2s", "shipped"), next(source.glob("*/*.*"))
    assert voice._t2s.info["cps"] == pytest.approx(11, abs=3), "characters a second, at 12.5 tokens a second"
    assert voice._s2a.voice(clip).atoks.shape == (3, 6) and len(voice.speakers) == 3
    words = ["say", "Six horses. Five rabbits.", "--t2s", "t2s", "--s2a", "shipped", "--speaker", clip, "--seed", 1]
    piped = subprocess.run([*PROGRAM, *map(str, words), "--stream"], capture_output=True, check=True).stdout
    seconds = run(*words, "--stream", "-o", "said.wav", "--json").json["seconds"]
    assert np.array_equal(soundfile.read(io.BytesIO(piped))[0], soundfile.read("said.wav")[0])
    assert soundfile.info("said.wav").duration == pytest.approx(seconds)
    pieces, whole = list(voice.stream("Six happy horses", seed=3)), voice.say("Six happy horses", seed=3)
    assert pieces[0].seconds < 0.35 and np.allclose(
        np.concatenate([each.wave for each in pieces]), whole.wave, atol=1e-4
    )
    assert "holds --json" in refused(*words, "--stream", "--json")
    with pytest.raises(api.UserError, match="not voice prompts"):
        voice.say("Six", guidance=1)


def test_the_real_mimi_gives_speech_back(real_speech):
    try:
        codec = Mimi({"model": MIMI})
    except Unavailable as error:
        pytest.skip(error.problem)
    clip = api.Audio(*soundfile.read(sorted((real_speech / "ljspeech/wavs").iterdir())[1], dtype="float32"))
    tokens = codec.encode(clip)
    assert tokens.shape == (8, 24) and stoi(codec.decode(torch.tensor(tokens)), clip) > 0.85


def model_for(frame_rate, token_rate, **options):
    torch.manual_seed(0)
    codec = {"kind": "mimi", "identity": "one", "rate": frame_rate, "codes": 20}
    semantic = codec | {"rate": token_rate, "kind": "mimi" if frame_rate == token_rate else "mel"}
    columns = {"atoks": codec | {"state": {"vectors": torch.randn(3, 20, 4)}}, "stoks": semantic}
    info = {"columns": columns, "quantizers": 3, "semantic_codes": 20, "speaker_width": 0}
    model = s2a.make_model("micro", depth=2, heads=1, dataset=SimpleNamespace(info=info), prompt_seconds=1, **options)
    for name, parameter in model.named_parameters():  # the layers outweigh the tied tables, or it would repeat one code
        parameter.data += (0.01 if "embds" in name else 0.3) * torch.randn_like(parameter)
    return model.eval()


@pytest.mark.parametrize("pattern", ["delay", "depth"])
@pytest.mark.parametrize("rates", [(12.5, 12.5), (12.5, 25), (75, 12.5)])
def test_generation_continues_each_prompt_as_the_uncached_model_would(pattern, rates):
    model, rng = model_for(*rates, pattern=pattern), np.random.default_rng(0)
    shape, model.decoded = model.shape, lambda tokens: tokens
    model._makers["audio"], stoks = None, [torch.randint(20, (count,)) for count in (8, 12)]
    prompts = [Prompt(rng.integers(20, size=n), rng.integers(20, size=(3, shape.frames_for(n)))) for n in (6, 2)]
    for own, prompt, atoks in zip(stoks, prompts, model.speak(stoks, prompts, Sampling(0)), strict=True):
        assert atoks.shape == (3, len(own) * rates[0] / rates[1]) and (not shape.known or torch.equal(atoks[0], own))
        whole = torch.cat([torch.tensor(prompt.stoks), own]), torch.cat([torch.tensor(prompt.atoks), atoks], dim=1)
        batch = whole[0][None], whole[1][None], torch.zeros(1, 0), torch.tensor([start := prompt.atoks.shape[1]])
        logits = model(*batch)[0]
        ranked = delay.undelayed(torch.nn.functional.pad(logits[..., :20].argmax(dim=-1), (1, 0)), shape.lag)
        sure = atoks.shape[1] - shape.extra_positions  # the last see what a longer clip of the batch draws after them
        assert len(atoks[1:].unique()) > 1 and torch.equal(ranked[0, :, start:][:, :sure], atoks[shape.known :, :sure])
        assert model.get_metrics()["acc_2"][1] == model.loss_counts(*batch)["loss"] == atoks.shape[1]
