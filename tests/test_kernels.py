"""The C kernels give what torch gives in float64, on every instruction set, and training goes on without them."""

import os
import random
import shutil
import sys

import pytest
import torch
from helpers import ROOT, run
from torch.nn import functional

from whisper_train.nn import cpu, kernels
from whisper_train.nn.attention import Rotation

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


def fused(parts, turns, visible, causal, upstream):
    angles = [each for turn in turns for each in ((turn.cos, turn.sin) if turn else (None, None))]
    mixed = cpu.attend_fused(parts, angles, visible, causal, 0.2)
    return [mixed, *torch.autograd.grad(mixed, parts, upstream)]


def exact(parts, turns, visible, causal, upstream):
    parts = [each.detach().double().requires_grad_() for each in parts]
    heads = [each.unflatten(2, (-1, 64)).transpose(1, 2) for each in parts]
    heads = [turn(each) if turn else each for each, turn in zip(heads, [*turns, None], strict=True)]
    mixed = functional.scaled_dot_product_attention(*heads, visible, is_causal=causal, scale=0.2)
    mixed = mixed.transpose(1, 2).flatten(2)
    return [mixed, *torch.autograd.grad(mixed, parts, upstream.double())]


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 4e-2)])
def test_attention_and_its_gradients(dtype, tolerance):
    rng = random.Random(0)
    torch.manual_seed(0)
    for _ in range(100):
        batch, width, causal, queries = rng.randint(1, 3), 64 * rng.randint(1, 2), rng.random() < 0.4, rng.choice(EDGES)
        keys = queries if causal else rng.choice(EDGES)
        parts = [torch.randn(batch, each, width, dtype=dtype, requires_grad=True) for each in (queries, keys, keys)]
        turns = rng.choice([[None, None], [Rotation.at(torch.arange(queries)), Rotation.at(3 * torch.arange(keys))]])
        visible = (torch.rand(batch, 1, 1, keys) < 0.6) | (torch.arange(keys) == 0)
        case = parts, turns, None if causal else rng.choice([visible, None]), causal, torch.randn_like(parts[0])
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


@pytest.mark.skipif(torch.backends.cpu.get_cpu_capability() != "AVX512", reason="the tests above ran on AVX2")
def test_the_same_with_avx2():
    words = ["-m", "pytest", "-q", "-p", "no:cacheprovider", ROOT / "tests/test_kernels.py", "-k", "not gcc"]
    assert "9 passed" in run(*words, program=[sys.executable], env={"ATEN_CPU_CAPABILITY": "avx2"}).out


def test_without_a_place_to_keep_them_or_without_gcc(tmp_path):
    shutil.copy(kernels.SOURCE, tmp_path)
    (tmp_path / "__pycache__").touch()
    script = "import sys, pathlib, torch; from whisper_train.nn import kernels, transformer\n"
    script += "kernels.SOURCE = pathlib.Path(sys.argv[1]); torch.manual_seed(0)\n"
    script += "block, x = transformer.Block(1, 1, 1, True), torch.randn(2, 70, 64, requires_grad=True)\n"
    script += "block(x, transformer.Rotation.at(torch.arange(70))).square().sum().backward()\n"
    script += "print(bool(kernels.library()), float(x.grad.norm()))"
    built, plain = (
        run("-c", script, tmp_path / "kernels.c", program=[sys.executable], env={"PATH": path})
        for path in (os.environ["PATH"], "")
    )
    assert (built.out.split()[0], plain.out.split()[0]) == ("True", "False")
    assert "gcc" not in built.err and plain.err.count("apt install gcc") == 1
    assert float(built.out.split()[1]) == pytest.approx(float(plain.out.split()[1]), rel=1e-5)
