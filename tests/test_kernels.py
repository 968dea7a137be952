"""The C kernels give what torch gives in float64, on every instruction set, and training goes on without them."""

import os
import random
import shutil
import sys
from functools import partial

import pytest
import torch
from helpers import ROOT, run
from torch.nn import functional

from whisper_train.nn.attention import Rotation
from whisper_train.nn.backends import cpu, dispatch, kernels
from whisper_train.nn.blocks import checkpoint_activations
from whisper_train.support.errors import UserError
from whisper_train.tasks import s2a

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or not shutil.which("gcc") or "AVX" not in torch.backends.cpu.get_cpu_capability(),
    reason="needs Linux, gcc and AVX2",
)
EDGES = [1, 2, 5, 6, 7, 15, 16, 17, 47, 49, 63, 64, 65, 127, 129, 200]


def error(found, wanted):
    return float((found.detach().double() - wanted.detach()).abs().max() / wanted.detach().abs().max().clamp(min=1))


def on_threads(count, function, *arguments):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        return function(*arguments)
    finally:
        torch.set_num_threads(before)


def strided(rng, rows, columns):
    """Among NaNs, so that reading a neighbour shows."""
    step, flipped = rng.choice([1, 1, 2]), rng.random() < 0.5
    high, wide = (columns, rows) if flipped else (rows, columns)
    own = torch.full((high + 2, step * wide + 2), torch.nan)[1:-1, 1:-1:step].normal_()
    return own.T if flipped else own


def test_products_of_any_shape_and_strides():
    rng = random.Random(0)
    torch.manual_seed(0)
    for _ in range(300):
        rows, columns, depth = (rng.choice([*EDGES, 384, 385, 800]) for _ in range(3))
        left, right, bias = strided(rng, rows, depth), strided(rng, depth, columns), torch.randn(columns)
        bias = rng.choice([bias, None])
        found = on_threads(1, kernels.multiply, left, right, bias)
        assert error(found, left.double() @ right.double() + (0 if bias is None else bias)) < 3e-6
        assert torch.equal(found, on_threads(rng.choice([2, 3, 6]), kernels.multiply, left, right, bias))


@pytest.mark.parametrize("bf16", [False, True])
def test_the_operations_fused_into_a_product(bf16):
    if bf16 and not kernels.HAS_BF16:
        pytest.skip("needs AVX-512 with bf16")
    rng = random.Random(0)
    torch.manual_seed(0)
    for _ in range(150):
        rows, depth = (rng.choice([*EDGES, 384, 769, 1600]) for _ in range(2))
        columns = rng.choice([16, 48, 64, 400, 832, 1, 23, 450])
        left, right = strided(rng, rows, depth), strided(rng, depth, columns).mul_(3 / depth**0.5)
        names = [name for name in ("plus", "times", "slopes") if columns % 16 == 0 and rng.random() < 0.5]
        extras = {name: torch.randn(rows, columns + 3)[:, 3:] for name in names}
        sums, room = torch.empty(rows), torch.full((rows, columns + 2), 7.0)
        multiply = partial(kernels.multiply, left, right, bf16=bf16, **extras)
        found = on_threads(rng.choice([2, 3, 6]), partial(multiply, sums=sums, out=room[:, 1:-1]))
        assert torch.equal(found, on_threads(1, multiply)) and (room[:, [0, -1]] == 7).all()
        wanted = torch.mm(*((each.bfloat16() if bf16 else each).double() for each in (left, right)))
        wanted = ((wanted + extras.get("plus", 0)) * extras.get("times", 1)).requires_grad_()
        if "slopes" in extras:
            before, wanted = wanted, functional.gelu(wanted)
            assert error(extras["slopes"], torch.autograd.grad(wanted.sum(), before)[0]) < 3e-5
        assert error(found, wanted) < 3e-6 and error(sums, left.double().sum(dim=1)) < 1e-5


def test_gelu_and_its_slope_everywhere():
    given = torch.cat([torch.linspace(-20, 20, 15_996), torch.tensor([0, 1e30, -1e30, torch.nan])])
    slopes, exact = torch.empty(1, len(given)), given.double().requires_grad_()
    found, wanted = kernels.multiply(torch.ones(1, 1), given[None], slopes=slopes), functional.gelu(exact)
    for own, other in ((found, wanted), (slopes, torch.autograd.grad(wanted.sum(), exact)[0])):
        torch.testing.assert_close(own[0].double(), other, atol=5e-7, rtol=3e-7, equal_nan=True)


def fused(parts, rotations, visible, causal, upstream):
    mixed = cpu.attend_fused(parts, rotations, visible, causal, 0.2)
    return [mixed, *torch.autograd.grad(mixed, parts, upstream)]


def exact(parts, rotations, visible, causal, upstream):
    parts = [each.detach().double().requires_grad_() for each in parts]
    heads = [each.unflatten(2, (-1, 64)).transpose(1, 2) for each in parts]
    heads = [rotate(each) if rotate else each for each, rotate in zip(heads, [*rotations, None], strict=True)]
    mixed = functional.scaled_dot_product_attention(*heads, visible, is_causal=causal, scale=0.2)
    mixed = mixed.transpose(1, 2).flatten(2)
    return [mixed, *torch.autograd.grad(mixed, parts, upstream.double())]


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 4e-2)])
def test_attention_and_its_gradients(dtype, tolerance, monkeypatch):
    rng = random.Random(0)
    torch.manual_seed(0)
    for _ in range(100):
        batch, width, causal, queries = rng.randint(1, 3), 64 * rng.randint(1, 2), rng.random() < 0.4, rng.choice(EDGES)
        keys = queries if causal else rng.choice(EDGES)
        monkeypatch.setattr(kernels, "MAX_SAVED_HEADS", rng.choice([0, 6]))
        parts = [torch.randn(batch, each, width, dtype=dtype, requires_grad=True) for each in (queries, keys, keys)]
        rotations = rng.choice(
            [[None, None], [Rotation.at(torch.arange(queries)), Rotation.at(3 * torch.arange(keys))]]
        )
        visible = (torch.rand(batch, 1, 1, keys) < 0.6) | (torch.arange(keys) == 0)
        case = parts, rotations, None if causal else rng.choice([visible, None]), causal, torch.randn_like(parts[0])
        found = on_threads(1, fused, *case)
        assert max(map(error, found, exact(*case))) < tolerance
        assert all(map(torch.equal, found, on_threads(3, fused, *case)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("part", range(3))
def test_a_nan_is_not_hidden_and_huge_scores_make_none(dtype, part):
    parts = [(30 * torch.randn(2, 70, 64, dtype=dtype)).requires_grad_() for _ in range(3)]
    case = parts, [None, None], None, True, torch.ones_like(parts[0])
    assert all(each.isfinite().all() for each in fused(*case))
    parts[part].data[0, 66, 5] = torch.nan
    mixed = fused(*case)[0]
    assert mixed[0, 66].isnan().any() and mixed[1].isfinite().all()


@pytest.mark.parametrize("change", ["none", "frozen", "checkpointed", "bf16", "hooked", "replaced", "approximate"])
def test_fused_layers_give_what_the_modules_would(change, monkeypatch):
    if change == "bf16" and not kernels.HAS_BF16:
        pytest.skip("needs AVX-512 with bf16")
    torch.manual_seed(0)
    model = s2a.make_model("micro", depth=2, heads=2, tunables=s2a.Tunables(q0_loss_mult=3))
    for parameter in model.parameters():
        parameter.data += 0.05 * torch.randn_like(parameter)
    stoks, atoks, speakers = torch.randint(512, (2, 30)), torch.randint(1024, (2, 4, 90)), torch.randn(2, 192)
    stoks[1, 20:], atoks[1, :, 60:], block = 512, 1024, model.decoder.layers[1]
    {
        "frozen": lambda: [each.requires_grad_(False) for each in (block.mlp, block.attn, block.cross_attn.key)],
        "checkpointed": lambda: checkpoint_activations(model),
        "hooked": lambda: block.attn.value.register_forward_hook(lambda _, __, output: 2 * output),
        "replaced": lambda: block.mlp.__setitem__(1, torch.nn.ReLU()),
        "approximate": lambda: block.mlp.__setitem__(1, torch.nn.GELU("tanh")),
    }.get(change, int)()
    norms, layer_norm, results = [], torch.native_layer_norm, []  # which only a fused layer calls
    monkeypatch.setattr(torch, "native_layer_norm", lambda *given: norms.append(1) or layer_norm(*given))
    monkeypatch.setattr(cpu, "wants_products", lambda: True)
    for half in (change == "bf16", False):
        with torch.autocast("cpu", torch.bfloat16, enabled=half):
            loss = model(stoks, atoks, speakers)[1]
        results.append([loss, *torch.autograd.grad(loss, [each for each in model.parameters() if each.requires_grad])])
        monkeypatch.setattr(dispatch, "is_cpu_training", lambda _: False)
    assert len(norms) == {"checkpointed": 22, "hooked": 8, "replaced": 8, "approximate": 8}.get(change, 11)
    for found, wanted in zip(*results, strict=True):
        assert (found - wanted).norm() <= (5e-2 if change == "bf16" else 2e-5) * wanted.norm()


@pytest.mark.skipif(torch.backends.cpu.get_cpu_capability() != "AVX512", reason="the tests above ran on AVX2")
def test_the_same_with_avx2():
    words = ["-m", "pytest", "-q", "-p", "no:cacheprovider", ROOT / "tests/test_kernels.py", "-k", "not gcc"]
    assert "18 passed" in run(*words, program=[sys.executable], env={"ATEN_CPU_CAPABILITY": "avx2"}).out


def test_the_site_chooses_the_kernels(monkeypatch):
    for name, built, products in (("All", True, True), ("attention", True, False), ("none", False, False)):
        monkeypatch.setenv("WHISPER_TRAIN_CPU_KERNELS", name)
        assert (bool(kernels.library.__wrapped__()), cpu.wants_products.__wrapped__()) == (built, products)
    monkeypatch.setenv("WHISPER_TRAIN_CPU_KERNELS", "off")
    with pytest.raises(UserError, match="cpu_kernels is 'off'"):
        kernels.library.__wrapped__()


def test_without_a_place_to_keep_them_or_without_gcc(tmp_path):
    sources = shutil.copytree(kernels.SOURCES, tmp_path / "kernels", ignore=shutil.ignore_patterns("__pycache__"))
    (sources / "__pycache__").touch()
    script = "import sys, pathlib, torch; from whisper_train.nn import transformer\n"
    script += "from whisper_train.nn.backends import kernels\n"
    script += "kernels.SOURCES = pathlib.Path(sys.argv[1]); torch.manual_seed(0)\n"
    script += "block, x = transformer.Block(1, 1, 1, True), torch.randn(2, 70, 64, requires_grad=True)\n"
    script += "block(x, transformer.Rotation.at(torch.arange(70))).square().sum().backward()\n"
    script += "print(bool(kernels.library()), float(x.grad.norm()))"
    built, plain = (
        run("-c", script, sources, program=[sys.executable], env={"PATH": path}) for path in (os.environ["PATH"], "")
    )
    assert (built.out.split()[0], plain.out.split()[0]) == ("True", "False")
    assert "gcc" not in built.err and plain.err.count("apt install gcc") == 1
    assert float(built.out.split()[1]) == pytest.approx(float(plain.out.split()[1]), rel=1e-5)
