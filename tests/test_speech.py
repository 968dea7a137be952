"""From recordings to speech from text: `vq_stoks`, `t2s`, `say`, `infer` and `evaluate`."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import soundfile
import torch
from helpers import demo_corpus, feed_of, metric, read, refused, run, stored, train

from whisper_train.api import Synthesizer, UserError, load_model
from whisper_train.audio.batch import padded_waves
from whisper_train.families.whisperspeech.babble import checked_tokens
from whisper_train.nn.sampling import Sampling
from whisper_train.tasks import s2a, t2s
from whisper_train.text.sentences import split_text

JUDGE = """
import torch

class Judge(torch.nn.Linear):  # it can transcribe, and has no infer
    def forward(self, x):
        return None, super().forward(x).mean()

    def transcribe(self, clips, language=None):
        return [f"speech in {language}"] * len(clips)

def load_datasets():
    return [[(torch.ones(1),)] * 4] * 2

def make_model():
    return Judge(1, 1)
"""


def shaken(model):
    for parameter in model.parameters():
        parameter.data += 0.05 * torch.randn_like(parameter)
    return model.eval()


def test_all_three_models_train_and_then_speak_without_their_dataset(small_whisper):
    run("prepare", demo_corpus("in", count=9), "data", "--extract", "none", "--language", "en")
    train(f"vq_stoks {small_whisper} --codes 16 --code-width 8 --window-seconds 3", "data", "--devices", 2)
    assert all(
        list(metric("vq_stoks", f"metrics/{name}")) == [0, 2] for name in ("wer", "wer_unquantised", "codes_used")
    )
    assert all(metric("vq_stoks", f"losses/{name}") for name in ("ce", "kl", "commitment"))
    run("prepare", "data", "data", "--codec", "mel", "--semantic", "vq_stoks")
    sample, quantizer = read(feed_of("data", ["stoks", "audio"]))[0][0], load_model("vq_stoks")
    wave = sample["audio"].resampled(16_000).wave
    codes = quantizer.quantised(quantizer._states(padded_waves([wave], 48_000)), [("", "en", len(wave))])[1]
    assert codes.tolist() == sample["stoks"].tolist()

    train("t2s micro --frozen-embeddings --speaker-vectors", "data")
    train("s2a micro --frozen-embeddings --depth 1 --aligned", "data", "--tunables", "--speaker-dropout 0.1")
    assert torch.equal(
        stored("t2s")["state_dict"]["model.tokens.main.weight"][:16], quantizer.bottleneck.quantizer.codebook
    )
    scores = run("evaluate", "t2s", "--s2a", "s2a", "--recogniser", small_whisper, "--json").json
    assert {"wer", "wer_real", "wer_round_trip", "speaker_similarity", "right_voice"} <= set(scores) and scores[
        "generated"
    ] == 1
    assert scores["speaker_similarity_round_trip"] > 0.9
    Path("judge.py").write_text(JUDGE)
    train("judge.py", "", name="judge", steps=1)
    rows = run("evaluate", "s2a", "--recogniser", "judge", "--json").json["utterances"]
    assert json.loads(Path(rows).read_text())["hypothesis"] == "speech in en"
    assert "--speaker-vectors" in refused("export", "t2s", "t2s.model", "--format", "whisperspeech")
    shutil.rmtree("data")
    shutil.rmtree("vq_stoks")

    voice, reference = Synthesizer("t2s", "s2a"), next(Path("in").glob("*/*.*"))
    words = ["say", "One. Two!", "--t2s", "t2s", "--s2a", "s2a", "--seed", 1, "--speaker"]
    run(*words, voice.speakers[1], "-o", "said.wav")
    once, other = (voice.say("One. Two!", voice.speakers[1], seed=seed) for seed in (1, 2))
    once.save("again.wav")
    assert Path("said.wav").read_bytes() == Path("again.wav").read_bytes() and not np.array_equal(once.wave, other.wave)
    assert voice.say("one", reference, cps=20, top_k=3).seconds > 0
    run("infer", "s2a", reference, "--speaker", voice.speakers[2], "-o", "respoken.wav")
    assert soundfile.info("respoken.wav").duration == pytest.approx(soundfile.info(reference).duration, abs=0.05)

    assert f"Did you mean {voice.speakers[0]}?" in refused(*words, voice.speakers[0] + "x", "-o", "no.wav")
    assert "the text is empty" in refused("say", " ", *words[2:-1], "-o", "no.wav") and not Path("no.wav").exists()
    for text, options, message in (("one", {"language": "pl"}, "not trained on the language"), ("?!", {}, "nothing")):
        with pytest.raises(UserError, match=message):
            voice.say(text, **options)
    with pytest.raises(UserError, match="a model of s2a, not of t2s"):
        Synthesizer("s2a", "t2s")
    assert np.array_equal(voice.say("one", temperature=1e-40).wave, voice.say("one", temperature=0).wave)
    scores_of = voice._t2s.tokens.scores
    voice._t2s.tokens.scores = lambda x: scores_of(x).index_fill(-1, torch.tensor(voice._t2s.stop), -1e9)
    assert voice.say("one", cps=15).seconds == pytest.approx(1.6)


def test_only_the_sentences_that_babble_are_drawn_again(capsys):
    model, asked = t2s.make_model("micro", heads=1), []
    good, stalled, endless = torch.arange(50), torch.tensor([1, 2, *[3] * 60]), torch.arange(500)
    draws = iter([[good, stalled, endless], [good + 1, endless], [stalled], [endless]])

    def generate(text, languages, cps, limit, temperature, *_):
        asked.append(([chr(row[0]) for row in text], temperature))
        return [each[:limit] for each in next(draws)]

    model.generate = generate
    kept = checked_tokens(model, [letter * 30 for letter in "abc"], [0] * 3, [15] * 3, Sampling(temperature=0))
    assert asked == [(["a", "b", "c"], 0), (["b", "c"], 0.7), (["c"], 0.7), (["c"], 0.7)]
    assert all(map(torch.equal, kept, [good, good + 1, stalled]))
    assert capsys.readouterr().err.count("did not stop in 4 draws of 'ccc") == 1


@pytest.mark.parametrize("task", [s2a, t2s])
def test_at_the_base_width_mup_differs_only_in_starting_with_no_logits(task):
    models = []
    for parametrisation in ("mup", "whisperspeech"):
        torch.manual_seed(0)
        models.append(task.make_model("micro", depth=1, tunables=task.Tunables(parametrisation=parametrisation)))
    ours, theirs = (each.state_dict() for each in models)
    differing = [name for name in ours if not torch.equal(ours[name], theirs[name])]
    assert differing and all(name.startswith(("head.", "tokens.")) and not ours[name].any() for name in differing)


def test_cached_t2s_generation_equals_uncached():
    torch.manual_seed(0)
    model = shaken(t2s.make_model("micro"))
    with pytest.raises(UserError, match="attends to 30 s of padding"):
        model.export("whisperspeech", Path("t2s.model"))
    batch = torch.tensor([[72, 105, 33], [65, 0, 0]]), torch.tensor([0, 3]), torch.tensor([15.0, 9.0])
    for number, tokens in enumerate(model.generate(*batch, limit=12, temperature=0)):
        text, *facts = (part[number : number + 1] for part in batch)
        logits = model(text[text > 0][None], *facts, tokens[None])[0]
        assert len(tokens) > 3 and torch.equal(logits[0, :-1, :512].argmax(dim=1), tokens)


def test_cached_generation_of_an_aligned_s2a_equals_uncached():
    torch.manual_seed(0)
    model = shaken(s2a.make_model("micro", aligned=True, depth=2, dataset=SimpleNamespace(info={})))
    stoks, speakers = torch.tensor([[3, 9, 4, 100]]), torch.randn(1, 192)
    generated = model.generate(stoks, speakers, temperature=0)
    ranked = model(stoks, generated, speakers)[0][..., :1024].argmax(dim=-1)
    assert all(torch.equal(ranked[:, q, q : q + 12], generated[:, q]) for q in range(4))


@pytest.mark.parametrize("seed", range(10))
def test_split_text_loses_nothing_and_keeps_within_its_limit(seed):
    rng = np.random.default_rng(seed)
    text = "".join(rng.choice(["Mr. ", "go ", "Żółw", ", ", ". ", "你好。", "?\n\n", "3.5 "], 300))
    pieces = split_text(text, limit := int(rng.integers(100, 300)))
    assert "".join("".join(pieces).split()) == "".join(text.split())
    assert all(0 < len(piece.encode()) <= limit for piece in pieces)
