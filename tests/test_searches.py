"""The transducer's loss, the three searches and the language model, each against a sum or a search over everything."""

import gc
import gzip
import math
import tracemalloc
from collections import Counter
from itertools import combinations, product
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.nn import functional

from whisper_train import api
from whisper_train.api import Audio, UserError
from whisper_train.audio import fbank
from whisper_train.families.recognition import seq2seq, transducer_loss
from whisper_train.families.recognition.ctc_model import CtcModel
from whisper_train.families.recognition.encoders import SpeechEncoder
from whisper_train.families.recognition.guide import CHARACTER_COST, Guide, State, Vocabulary, Weights, read_hotwords
from whisper_train.families.recognition.transducer import Joiner, Transducer
from whisper_train.families.recognition.units import Units
from whisper_train.text.arpa import END, START, UNKNOWN, LanguageModel, read_arpa

LETTERS = {"kind": "characters", "normalizer": "basic", "symbols": [" ", "a", "b"]}
INFO = {"units": LETTERS, "bands": {"mean": torch.zeros(80), "spread": torch.ones(80), "kind": "kaldi"}}


def recogniser(kind, seed=0, info=INFO, factor=4, streaming=False):
    torch.manual_seed(seed)
    parts = SpeechEncoder("conformer", "micro", 80, factor, 0, 1, streaming), info, "basic", (0, 0)
    model = kind(*parts, *{CtcModel: (), Transducer: (0, 0.3), seq2seq.Seq2Seq: (0, 0.5, 1)}[kind]).eval()
    if kind is Transducer:
        model.joiner.out.reset_parameters()  # or it would ignore the predictor
    return model


def over_all_alignments(join, heard, written, labels):
    """The log-probability of `labels`, from each choice of the frames in which they are written."""
    scores, ways = join(heard[:, None], written[None]).log_softmax(dim=2), []
    for chosen in combinations(range(len(heard)), len(labels)):
        done = [sum(each < frame for each in chosen) for frame in range(len(heard))]
        ways.append(sum(scores[frame, own, labels[own] if frame in chosen else 0] for frame, own in enumerate(done)))
    return torch.stack(ways).logsumexp(dim=0)


@pytest.mark.parametrize("seed", range(8))
def test_the_transducer_loss_and_its_gradients_are_the_sum_over_all_alignments(seed, monkeypatch):
    torch.manual_seed(seed)
    monkeypatch.setitem(transducer_loss.BLOCK_CELLS, "cpu", (1, 200, 10**6)[seed % 3])
    join, frames = Joiner(5, 4).double(), torch.randint(1, 8, (4,))
    texts = [torch.randint(1, 5, (int(torch.randint(count + 1, ())),)) for count in frames.tolist()]
    targets = torch.nn.utils.rnn.pad_sequence([*texts, torch.ones(1).long()], batch_first=True)[:-1]
    join.out.reset_parameters()
    shapes = (4, 7, 4 + 5), (4, targets.shape[1] + 1, 4)
    heard, written = ((3 * torch.randn(shape)).double().requires_grad_() for shape in shapes)
    ours = transducer_loss.transducer_losses(join, heard, written, frames, targets, 5)
    clips = zip(heard, frames, written, texts, strict=True)
    exact = -torch.stack([over_all_alignments(join, own[:count], *rest) for own, count, *rest in clips])
    weights, inputs = torch.rand(4).double(), [heard, written, *join.parameters()]
    torch.testing.assert_close(ours, exact)
    torch.testing.assert_close(*(torch.autograd.grad(each @ weights, inputs) for each in (ours, exact)))


def test_the_transducer_loss_never_holds_the_whole_lattice_of_scores():
    join, sizes, kept = Joiner(500, 8), [], []
    join.register_forward_hook(lambda _, given, logits: sizes.append(logits.numel()))
    heard, written = torch.randn(4, 200, 8 + 500, requires_grad=True), torch.randn(4, 51, 8)
    with torch.autograd.graph.saved_tensors_hooks(lambda each: kept.append(each.numel()) or each, lambda each: each):
        losses = transducer_loss.transducer_losses(
            join, heard, written, torch.full((4,), 200), torch.ones(4, 50).long(), 500
        )
    losses.sum().backward()
    whole = 4 * 200 * 51 * 500
    assert max(sizes) <= transducer_loss.BLOCK_CELLS["cpu"] < whole / 9 and sum(kept) < whole / 25
    assert heard.grad.isfinite().all()


def arpa_of(text, order=3, name="words.arpa"):
    Path("text.txt").write_text(text, "utf-8")
    return api.lm("text.txt", output=name, order=order)["output"]


def guide_score(guide, units):
    state, total = State(), 0
    if guide is None:
        return 0
    for unit in units:
        state, added = guide.advance(state, unit)
        total += added
    return total + guide.finish(state)


def own_score(model, states, text):
    """What a model's search should rank a whole text by, from its losses."""
    units, frames = torch.tensor([text], dtype=torch.long), torch.tensor([states.shape[1]])
    scores = model.frame_scores(states).transpose(0, 1)
    by_ctc = -functional.ctc_loss(scores, units, frames, torch.tensor([len(text)]), reduction="sum")
    if isinstance(model, Transducer):
        written = model.predictor(functional.pad(units, (2, 0)).unfold(1, 2, 1))
        return over_all_alignments(model.joiner, model.hearing(states)[0], written[0], text)
    if isinstance(model, seq2seq.Seq2Seq):
        logits = model.decoder(functional.pad(units, (1, 0)), model.decoder.memory(states, frames))
        by_decoder = -functional.cross_entropy(logits[0], functional.pad(units, (0, 1))[0], reduction="sum")
        return torch.lerp(by_decoder, by_ctc, seq2seq.SEARCH_CTC_WEIGHT) if by_ctc.isfinite() else by_ctc
    return by_ctc


@pytest.mark.parametrize("kind", [CtcModel, Transducer, seq2seq.Seq2Seq])
@pytest.mark.parametrize("seed", range(4))
@torch.no_grad()
def test_a_wide_beam_finds_the_best_text_and_a_batch_gives_what_each_clip_gives_alone(kind, seed):
    model, frames = recogniser(kind, seed), torch.tensor([4, 2, 3])
    states = 3 * torch.randn(3, 4, model.width)
    if seed % 2:
        Path("hot.txt").write_text("BA")
        model.adjust(lm=arpa_of("ab a\nab\nb b a\n"), hotwords="hot.txt", hotword_boost=0.5)
    clips = [states[clip : clip + 1, :count] for clip, count in enumerate(frames)]
    for own, found in zip(clips, model.decode(states, frames, 128), strict=True):
        texts = [text for size in range(own.shape[1] + 1) for text in product((1, 2, 3), repeat=size)]
        best = max(texts, key=lambda text: own_score(model, own, text) + guide_score(model.guide, text))
        assert tuple(found) == best
    for size in (1, 3):
        alone = [model.decode(own, torch.tensor([own.shape[1]]), size)[0] for own in clips]
        assert model.decode(states, frames, size) == alone


@pytest.mark.parametrize("seed", range(6))
def test_a_built_language_model_is_a_distribution_after_any_history(seed):
    rng = np.random.default_rng(seed)
    words = [f"w{number}" for number in range(30)]
    lines = [" ".join(words[min(29, each)] for each in rng.geometric(0.2, rng.integers(1, 9))) for _ in range(3**seed)]
    model = LanguageModel(read_arpa(arpa_of("\n".join(lines), order=seed % 4 + 1)))
    for history in [(START,), (START, *lines[0].split()), (UNKNOWN,), tuple(rng.choice(model.words, 3))]:
        chances = [math.exp(model.log_probability(history, word)) for word in [*model.words, END, UNKNOWN]]
        assert sum(chances) == pytest.approx(1, abs=1e-4)


def test_the_guide_adds_up_to_the_language_models_score_in_any_units():
    record, weights = read_arpa(arpa_of("ab a\nab\n你好\n")), Weights(lm_weight=0.7, word_bonus=2)
    model, words = LanguageModel(record), [START, "ab", UNKNOWN, "你", "好", END]
    exact = sum(model.log_probability(tuple(words[:place]), words[place]) for place in range(1, 6))
    for kind, symbols in (("characters", "ab bbb你好"), ("sentencepiece", ["▁a", "b", "▁", "bb", "b你好"])):
        units = Units({"kind": kind, "normalizer": "basic", "symbols": sorted(set(symbols))})
        guide = Guide(units, Vocabulary(record, units), [], weights)
        total = guide_score(guide, [units.numbers[each] for each in symbols])
        assert total == pytest.approx(0.7 * (exact - 3 * CHARACTER_COST) + 2 * 4, abs=1e-4)


def test_an_arpa_file_is_read_as_people_have_it_and_a_faulty_one_is_named():
    text = Path(arpa_of("élan vital\nélan\n")).read_text("utf-8")
    same = [text.replace("\t", "  ").replace("\n", " \r\n").encode("utf-8-sig"), gzip.compress(text.encode())]
    same += [text.encode("utf-16"), ("The mark is \\data\\\nngram 1=nr\n" + text.replace("<unk>", "<UNK>")).encode()]
    for data in same:
        Path("other").write_bytes(data)
        assert read_arpa("other")["digest"] == read_arpa("words.arpa")["digest"]
    faults = {
        text[: text.index("\\3-grams")].encode(): "0 3-grams, and its header says 3",
        text.replace("\télan vital\t", "\télan vital a b\t").encode(): r"line \d+, is not a 2-gram",
        gzip.compress(text.encode())[:-20]: "cut short",
        b"mmap lm http://kheafield.com/code": "binary",
        b"just words": "not an ARPA",
    }
    for data, cause in faults.items():
        Path("other").write_bytes(data)
        with pytest.raises(UserError, match=cause):
            read_arpa("other")
    with pytest.raises(UserError, match="can write only 0%"):
        recogniser(CtcModel).adjust(lm="words.arpa")
    with pytest.raises(UserError, match="belongs to --lm"):
        recogniser(CtcModel).adjust(lm_weight=1)


def test_a_language_model_in_capitals_and_hotwords_are_put_into_the_models_spelling(real_speech):
    units = Units(LETTERS | {"symbols": list(" abcdefghijklmnopqrstuvwxyz")})
    vocabulary = Vocabulary(read_arpa(str(real_speech / "an4/etc/an4.lm")), units)
    assert vocabulary.words["rubout"] == "RUBOUT" and vocabulary.coverage > 0.99
    Path("hot.txt").write_text("# names\r\n New  York,\r\n\r\nnew york\r\nKiev", "utf-16")
    assert read_hotwords("hot.txt", units) == ["new york", "kiev"]
    Path("hot.txt").write_text("kiev\nR2D2")
    with pytest.raises(UserError, match=r"line 2: .* cannot spell 'R2D2'"):
        read_hotwords("hot.txt", units)


def restless_noise(seconds, seed):
    rng = np.random.default_rng(seed)
    noise = rng.normal(size=int(16_000 * seconds))
    return (noise * rng.random(200).repeat(int(80 * seconds) + 1)[: len(noise)] ** 4).astype("f")


@pytest.mark.parametrize(("kind", "factor", "size"), [(CtcModel, 2, 1), (Transducer, 4, 1), (Transducer, 2, 4)])
def test_a_stream_gives_the_same_words_however_it_is_fed(kind, factor, size):
    wave = restless_noise(4.321, factor)
    info = INFO | {"bands": fbank.statistics([Audio(wave, 16_000)], "kaldi")}
    (model := recogniser(kind, 2, info, factor, streaming=True)).adjust(chunk_ms=160)
    stream = model.stream(size)
    at_once = stream.feed(wave) + stream.finish()
    cuts = np.sort(np.random.default_rng(0).integers(len(wave), size=50))
    early = [word for piece in np.split(wave, cuts) for word in stream.feed(piece)]
    assert early + stream.finish() == at_once and early
    assert size > 1 or at_once == model.transcribe([Audio(wave, 16_000)])[0].split()
    assert stream.feed(wave[:0]) + stream.finish() == []


def test_a_stream_holds_no_more_as_it_goes_on():
    stream, wave, held = recogniser(Transducer, streaming=True).stream(3), restless_noise(2, 0), []
    tracemalloc.start()
    for _ in range(6):  # in the first few, small allocations are still settling
        counts = Counter(word for _ in range(4) for word in stream.feed(wave))
        gc.collect()  # which empties Python's stock of spare tuples
        files = tracemalloc.take_snapshot().statistics("filename")
        held.append(sum(each.size for each in files if "recognition" in str(each) or "numpy" in str(each)))
    tracemalloc.stop()
    assert counts and held[5] < held[3] + 20_000
