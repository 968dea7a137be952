"""Packed batches and replayed graphs give what padded batches do, in few shapes and without the host."""

import gc
import sys
from contextlib import contextmanager
from copy import deepcopy
from functools import partial
from types import SimpleNamespace
from unittest.mock import MagicMock

import numpy as np
import pytest
import torch
from fake_gpu import FakeGpu, cuda_without_a_driver
from fake_graphs import cuda_graphs, flash_attention
from helpers import TASKS, lines, metric, refused, run, toy, train
from test_speed import SMALL, clips  # noqa: F401
from torch._subclasses import FakeTensorMode
from torch.nn.utils.rnn import pad_sequence

from whisper_train.contract.protocols import loss_counts, loss_terms
from whisper_train.data.loading.feed import Batch
from whisper_train.data.order.batching import Batching
from whisper_train.data.order.plan import Plan
from whisper_train.data.order.shapes import fit_shapes, split_among, tight_shape
from whisper_train.families.whisperspeech.t2s import IGNORED
from whisper_train.nn import graphs
from whisper_train.support.errors import Failure
from whisper_train.tasks import s2a, t2s
from whisper_train.train.packer import Packer, can_pack
from whisper_train.train.passes import Passes, weights_of

CPU = torch.device("cpu")
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")

PROMPTED = {"prompt_seconds": 1, "dataset": SimpleNamespace(info={"speaker_width": 0})}


def small(task, tunables=None, **options):
    torch.manual_seed(0)
    model = task.make_model("micro", depth=2, heads=1, tunables=task.Tunables(**tunables or {}), **options)
    for parameter in model.parameters():
        parameter.data += 0.05 * torch.randn_like(parameter)
    return model


def batch_of(task, *lengths):
    def tokens(lengths, padding, *rows):
        return pad_sequence([torch.randint(1, 256, (each, *rows)) for each in lengths], True, padding)

    if task is s2a:
        atoks = tokens([3 * each - number % 3 for number, each in enumerate(lengths)], 1024, 4).mT.contiguous()
        return Batch((tokens(lengths, 512), atoks, torch.randn(len(lengths), 192)), len(lengths))
    facts = torch.randint(99, (len(lengths),)), 20 * torch.rand(len(lengths))
    return Batch(
        (tokens([1 + each * 2 // 3 for each in lengths[::-1]], 0), *facts, tokens(lengths, IGNORED)), len(lengths)
    )


def step(passes, batch):
    """The loss and the gradient of `batch`, taken as the trainer does."""
    batches = passes.packer.split(batch) if passes.packer else [batch]
    counts = [loss_counts(passes.model, each.arguments, each.samples) for each in batches]
    passes.prepare(batches, counts)
    loss = sum(
        sum(passes.take(each, weights_of(own, counts)).values()) for each, own in zip(batches, counts, strict=True)
    )
    gradient = torch.cat([each.grad.flatten() for each in passes.model.parameters()])
    passes.clear_gradients()
    return loss.cpu(), gradient.cpu()


def passes_of(model, shapes=None, device=CPU):
    return Passes(
        model,
        device,
        tuple,
        lambda loss: loss.backward(),
        None if shapes is None else Packer(model.packed_sides, shapes),
    )


def assert_close(found, wanted, tolerance=1e-5):
    assert all((own - other).norm() <= tolerance * other.norm() for own, other in zip(found, wanted, strict=True))


ROOMY = [tight_shape(np.array([[100, 300]] * 3)), tight_shape(np.array([[30, 90]] * 2))]


@pytest.mark.parametrize(
    ("task", "tunables", "options"),
    [
        (s2a, {}, {}),
        (s2a, {"causal_encoder": True}, {"aligned": True, "quantizers": 2}),
        (s2a, {}, {"aligned": True, "padded_encoder": True}),
        (s2a, {}, {"pattern": "depth", "aligned": True, **PROMPTED}),
        (s2a, {}, PROMPTED),
        (t2s, {}, {}),
        (t2s, {}, {"speaker_vectors": True}),
        (t2s, {"causal_encoder": False}, {"padded_encoder": True}),
    ],
)
def test_packing_changes_neither_the_loss_nor_the_gradient(task, tunables, options):
    model, batch = small(task, tunables, **options), batch_of(task, 40, 31, 7, 1)
    if options.get("speaker_vectors"):
        batch = Batch((*batch.arguments, torch.randn(4, 192)), 4)
    if options.get("prompt_seconds"):
        batch = Batch((*batch.arguments[:2], torch.zeros(4, 0), torch.tensor([30, 0, 6, 0])), 4)
    wanted = step(passes_of(model), batch)
    assert_close(step(passes_of(model, []), batch), wanted)
    with flash_attention():
        for shapes in (None, ROOMY):  # padded, and with many fillers
            assert_close(step(passes_of(model, shapes), batch), wanted)


def test_replays_follow_the_batch_the_weights_and_the_seed():
    model, found = small(s2a, {"frame_dropout": 0.3}), {}
    batches = [batch_of(s2a, *lengths) for lengths in ([40, 30, 20, 9], [9], [12, 9], [150])]  # the last fits no shape
    with flash_attention(), cuda_graphs() as recorded:
        replayed, eager = passes_of(model, ROOMY), passes_of(deepcopy(model), ROOMY)
        eager.replays = False
        step(replayed, batches[1])
        for seed, batch in enumerate(batches):
            for passes in (replayed, eager):
                next(passes.model.head.parameters()).data *= 1.5
                torch.manual_seed(seed)
                found[passes.replays] = step(passes, batch)
            assert_close(found[True], found[False])
    assert len(recorded) == 2 and sum(each.replays for each in recorded) >= 2 + 4  # each one's check, and the steps


def test_a_clip_with_padding_inside_it_and_a_forward_of_ones_own_stay_padded():
    model, batch = small(s2a), batch_of(s2a, 9, 5)
    batch.arguments[0][0, 3] = 512
    assert Packer(model.packed_sides).split(batch) == [batch] and can_pack(model)
    model.forward = lambda stoks, atoks, speakers: None
    assert not can_pack(model)


@pytest.mark.parametrize("seed", range(20))
def test_every_clip_gets_one_place_in_a_shape_that_holds_it(seed):
    rng = np.random.default_rng(seed)

    def batch(growth):
        return rng.integers(1, growth * rng.choice([2, 130, 900], 2), (rng.integers(1, 20 * growth), 2))

    shapes = fit_shapes([batch(1) for _ in range(rng.integers(1, 9))])
    for lengths in map(batch, [1, 1, 2, 3]):
        passes = split_among(lengths, shapes)
        assert np.array_equal(np.concatenate([lengths[rows] for rows, _ in passes]), lengths)
        for rows, shape in passes:
            filled = shape.filled(lengths[rows])
            assert filled.sum(axis=0).tolist() == list(shape.positions) and len(filled) == shape.slots
            assert (filled <= shape.longest).all() and ((filled > 0).all(axis=1) | (filled == 0).all(axis=1)).all()


@pytest.mark.parametrize("batching", [Batching(32), Batching(seconds=600)])
@pytest.mark.parametrize("task", ["s2a", "t2s"])
def test_a_thousand_steps_of_1_to_30_seconds_take_eight_shapes_and_little_padding(task, batching):
    rng = np.random.default_rng(0)
    seconds = rng.uniform(1, 30, 16_000).astype(np.float32)
    rates = [25, 75] if task == "s2a" else np.stack([rng.uniform(12, 18, len(seconds)), np.full(len(seconds), 25)], 1)
    lengths, plan = (
        (seconds[:, None] * rates).astype(int) + 1,
        Plan([np.array([16_000])], lambda *_: seconds, batching, 0),
    )
    batches = [lengths[[row for _, row, _ in plan.samples(number)]] for number in range(1, 1001)]
    shapes = fit_shapes(batches[:200])
    used = [shape for each in batches for _, shape in split_among(each, shapes)]
    assert len(set(used)) <= 8 and sum(each.sum() for each in batches) > 0.95 * sum(
        sum(each.positions) for each in used
    )


@pytest.mark.parametrize("task", [s2a, t2s])
def test_a_packed_pass_is_one_program_on_a_gpu_and_never_waits(task, monkeypatch):
    monkeypatch.setattr(torch.backends.cuda, "is_flash_attention_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
    model = small(task, {"token_dropout": 0.1, "frame_dropout": 0.1, "speaker_dropout": 0.1} if task is s2a else {})
    packer, batch, programs = Packer(model.packed_sides, ROOMY), batch_of(task, 90, 80, 70, 20, 9), []
    packed = [packer.pack(each, [1.0]) for each in packer.split(batch)]
    with FakeGpu() as fake:
        placed, (layout, buffer) = fake.place(model), packed[0]
        arguments, packing, _ = fake.place(layout.unpack(buffer))
        fake.step(partial(placed, packing=packing), arguments)
        assert sum(count for name, count in fake.operators.items() if "varlen" in name) == 2 * 7  # each way
        fake.step(placed, fake.place(batch.arguments))
    assert fake.waits == []

    torch.compiler.reset()
    with cuda_without_a_driver(), FakeTensorMode(allow_non_fake_inputs=True), torch.autocast("cuda", torch.bfloat16):
        weights = {
            name: torch.empty_like(each, device="cuda")
            for name, each in [*model.named_parameters(), *model.named_buffers()]
        }
        compiled = torch.compile(
            model, dynamic=True, fullgraph=True, backend=lambda graph, _: programs.append(graph) or graph
        )
        for layout, buffer in packed:
            arguments, packing, _ = layout.unpack(torch.empty_like(buffer, device="cuda"))
            output = torch.func.functional_call(
                compiled,
                {f"_orig_mod.{name}": each for name, each in weights.items()},
                tuple(arguments),
                {"packing": packing},
            )
            assert all(each.is_cuda for each in loss_terms(output).values())
    assert len({layout for layout, _ in packed}) == 2 and len(programs) == 1 and "varlen" in programs[0].code


@pytest.mark.parametrize("fault", ["differs", "cannot be recorded"])
def test_a_graph_that_is_wrong_is_not_used(fault, capsys):
    model, batch = small(s2a), batch_of(s2a, 20, 9)
    wanted, decode = step(passes_of(model), batch), model.decode

    def faulty(*arguments):
        logits, sums = decode(*arguments)
        recording = torch._C._len_torch_dispatch_stack() > 0
        if recording and fault != "differs":
            raise RuntimeError("operation not permitted when stream is capturing")
        return logits, sums * (1 + recording)

    model.decode = faulty
    with flash_attention(), cuda_graphs():
        assert_close(step(passes_of(model, ROOMY), batch), wanted)
    assert "without CUDA graphs" in "".join(capsys.readouterr())


def generate(model, task, device=CPU, temperature=1.0):
    torch.manual_seed(0)
    arguments, generator = (
        [each.to(device) for each in batch_of(task, 6, 4).arguments],
        torch.Generator(device).manual_seed(1),
    )
    if task is s2a:
        return model.generate(arguments[0], arguments[2], None, temperature, 5, generator, guidance=1).tolist()
    return [each.tolist() for each in model.generate(*arguments[:3], 21, temperature, 5, generator)]


@pytest.mark.parametrize(
    ("task", "options", "replays"), [(s2a, {"aligned": True}, 20), (s2a, {"pattern": "depth"}, 17), (t2s, {}, 20)]
)
def test_generation_replays_one_graph_for_each_frame(task, options, replays):
    model = small(task, **options).eval()
    wanted = generate(model, task)
    with cuda_graphs() as recorded:
        assert generate(model, task) == wanted
    assert [each.replays for each in recorded] == [replays]  # the first is taken as usual
    assert not any("_local_scalar_dense" in str(call.func) for call, _ in recorded[0].calls)


def test_a_run_that_replays_graphs_is_the_padded_run_and_resumes(clips):  # noqa: F811
    flags = ["--log-every-n-steps", 1, "--validate-every-n-steps", 3, "--accumulate-grad-batches", 2]
    flags += ["--lr-schedule", "step step_size=99", "--warmup-steps", 0]
    train(f"t2s {SMALL}", clips, *flags, name="padded", steps=5)
    for steps in (2, 5):
        done = train(TASKS / "replayed.py", clips, *flags, "--packing", "on", name="packed", steps=steps)
    assert "without CUDA graphs" not in done.err and len(lines("replays.log")) >= 10
    for key in ("train_loss", "grad_norm"):
        assert metric("packed", key) == pytest.approx(metric("padded", key), rel=1e-4)


def test_importing_the_package_does_not_import_the_compiler():
    script = "import sys, whisper_train.api; print('torch._dynamo' in sys.modules)"
    assert run("-c", script, program=[sys.executable]).out.strip() == "False"


def test_packing_is_refused_where_it_cannot_be_done(data):
    assert "cannot be packed" in refused(*toy(data, "--packing", "on"))


def test_a_slot_without_a_speaker_is_finite_in_fp16():
    model, (stoks, _, speakers) = small(s2a).half(), batch_of(s2a, 3).arguments
    assert model.encode(stoks, 0 * speakers.half())[0].states.isfinite().all()


@pytest.mark.parametrize("broken", [False, True])
def test_a_recording_that_cuda_gives_up_names_its_cause_and_the_way_round(broken, monkeypatch):
    @contextmanager
    def recording(*_, **__):
        yield
        if broken:
            raise RuntimeError("operation failed due to a previous error during capture")

    def function():
        raise RuntimeError(f"not permitted, with the collector {'on' if gc.isenabled() else 'off'}")

    monkeypatch.setattr(torch, "cuda", MagicMock(graph=recording))
    monkeypatch.setattr(graphs, "_stream", MagicMock())
    with pytest.raises(Failure if broken else RuntimeError, match="not permitted, with the collector off"):
        graphs.record(function, torch.device("cuda"), "training")
    assert gc.isenabled() and graphs.can_record(torch.device("cuda"))
    monkeypatch.setenv("WHISPER_TRAIN_CUDA_GRAPHS", "off")
    assert not graphs.can_record(torch.device("cuda"))


@pytest.mark.gpu
@needs_gpu
@pytest.mark.parametrize("crowded", [False, True])
@pytest.mark.parametrize("task", [s2a, t2s])
def test_a_gpu_replays_packed_passes_and_generation_in_turn(task, crowded, capsys, monkeypatch):
    monkeypatch.setattr(graphs, "is_crowded", lambda *_: crowded)
    model, batches = small(task), [batch_of(task, *range(700, 0, -70)), batch_of(task, 11, 3)]
    wanted, greedy = [step(passes_of(model), each) for each in batches], generate(model.eval(), task, temperature=0)
    device, shapes = torch.device("cuda", 0), [tight_shape(np.array([[750, 2250]] * 5)), *ROOMY]
    passes = passes_of(model.to(device), shapes, device)
    for _ in range(3):
        with torch.autocast("cuda", torch.bfloat16):
            for batch, own in zip(batches, wanted, strict=True):
                model.train()
                assert_close(step(passes, batch), own, 5e-2)
            passes.to_device(batch.arguments)  # as validation does
            assert generate(model.eval(), task, device) == generate(model, task, device) != greedy
        assert generate(model, task, device, 0) == greedy
        torch.cuda.empty_cache()
    assert passes.replays and "graph" not in "".join(capsys.readouterr())
