"""A pretended CUDA device, which notes every operator that runs on it and every time that the host waits for it.

    with FakeGpu() as gpu:
        model, batch = gpu.place(model), gpu.place(batch)
        gpu.step(model, batch)
    assert gpu.waits == []

Its tensors are CUDA tensors to torch and to the model, so autocast and every `is_cuda` branch act as on a GPU. Their
values are computed on the CPU. Those of `FakeTensorMode` have none, so a pass would end at its first wait, and
`transformers` recognises them and skips the very checks that wait. `FakeGpu("mps")` is Apple's GPU in the same way.
"""

import copy
import ctypes
import sys
import traceback
from collections import Counter
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest import mock

import pytest
import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes, return_and_correct_aliasing

from whisper_train.contract.protocols import SetsUp, loss_terms, offers
from whisper_train.support.transfers import keep_host_copies

CUDA, CPU, TORCH = torch.device("cuda", 0), torch.device("cpu"), Path(torch.__file__).parent
# Their result, or its shape, depends on values, or their CUDA kernel reads values back or copies a list to the device.
WAITING = {
    *("_local_scalar_dense", "equal", "allclose", "is_nonzero", "_linalg_check_errors"),
    *("nonzero", "masked_select", "bincount", "histc", "_unique", "_unique2", "unique_dim", "unique_consecutive"),
    *("_ctc_loss", "_ctc_loss_backward", "masked_scatter_backward"),
}
INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
PINNING = {torch.ops.aten.is_pinned.default: lambda _: False, torch.ops.aten._pin_memory.default: torch.clone}


@contextmanager
def cuda_without_a_driver(kind="cuda"):
    """Let torch index CUDA or MPS tensors that have no memory, and autocast them. `FakeTensorMode` needs this too."""
    if getattr(torch, kind).is_available():
        with torch.autograd.set_multithreading_enabled(False):
            yield
        return
    # torch looks up a device's guard in a table, where a CPU build has none for CUDA. That of `meta` does nothing.
    library = ctypes.CDLL(str(TORCH / "lib" / f"libc10.{'dylib' if sys.platform == 'darwin' else 'so'}"))
    guards = (ctypes.c_void_p * 15).in_dll(library, "_ZN3c104impl26device_guard_impl_registryE")
    own, meta = {"cuda": 1, "mps": 13}[kind], 14  # their numbers in c10::DeviceType
    before, guards[own] = guards[own], guards[meta]
    answers = {"_lazy_init": None, "is_bf16_supported": True, "is_current_stream_capturing": False}
    try:
        with ExitStack() as stack:
            for name, answer in answers.items():
                stack.enter_context(mock.patch.object(torch.cuda, name, lambda *_, answer=answer, **__: answer))
            stack.enter_context(mock.patch("torch.cuda.amp.common.amp_definitely_not_available", lambda: False))
            stack.enter_context(torch.autograd.set_multithreading_enabled(False))
            yield
    finally:
        guards[own] = before


class OnGpu(Tensor):
    """A CUDA tensor whose `held` values are on the CPU."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    device, is_cuda, is_mps, is_meta = CUDA, True, False, False
    in_backward = False

    def __new__(cls, held):
        # Autograd would ask the driver for a CUDA gradient's stream, so it is told that gradients are on `meta`.
        gradient = cls.in_backward and not torch.is_grad_enabled()
        layout = {"strides": held.stride(), "storage_offset": held.storage_offset(), "dtype": held.dtype}
        self = Tensor._make_wrapper_subclass(cls, held.shape, **layout, device="meta" if gradient else cls.device)
        self.held = held
        return self

    def backward(self):
        leaves, nodes, seen = [], [self.grad_fn], set()
        while nodes:
            if (node := nodes.pop()) is not None and node not in seen:
                seen.add(node)
                nodes += [each for each, _ in node.next_functions]
                leaves += [node.variable] if isinstance(getattr(node, "variable", None), OnGpu) else []
        with mock.patch.object(OnGpu, "in_backward", True), torch.no_grad():
            super().backward()
        for leaf in leaves:
            leaf.grad = None if leaf.grad is None else OnGpu(leaf.grad.held)

    def __repr__(self):
        return f"OnGpu({self.held})"

    def tolist(self):
        return self.cpu().tolist()

    @classmethod
    def __torch_dispatch__(cls, operator, types, arguments=(), named=None):
        raise RuntimeError(f"{operator} was given a tensor of a FakeGpu outside its block")


def _line():
    """The innermost line of the call stack that is neither torch's nor this file's."""
    frames = reversed(traceback.extract_stack())
    frame = next(each for each in frames if each.filename != __file__ and not each.filename.startswith(str(TORCH)))
    return f"{'/'.join(Path(frame.filename).parts[-3:])}:{frame.lineno}: {frame.line}"


def _mapped(function, value):
    """`value`, with `function` of each tensor in it. It is several times as fast as torch's `tree_map`."""
    if isinstance(value, (list, tuple)):
        return type(value)([_mapped(function, each) for each in value])
    if isinstance(value, dict):
        return {name: _mapped(function, each) for name, each in value.items()}
    return function(value) if isinstance(value, Tensor) else value


def _is_host(value):
    return isinstance(value, Tensor) and value.is_cpu


def _wait(name, given, ends_on_gpu):
    """Why the host waits for an operator that is `given` these arguments by name, if it does."""
    if name in ("_to_copy", "copy_"):
        source = given["src" if name == "copy_" else "self"]
        if (not source.is_cpu) != ends_on_gpu and source.numel() and not given.get("non_blocking"):
            return "a blocking copy to the device" if ends_on_gpu else "a copy to the host"
    if name in INDEXING:
        indices = [each for each in given["indices"] if each is not None]
        values = given.get("values")
        fills = len(indices) == 1 and _is_host(values) and values.numel() == 1 and not given.get("accumulate")
        if (
            any(not each.is_cpu and each.dtype == torch.bool for each in indices) and not fills
        ):  # which is a masked_fill
            return "indexing by a mask"
        if any(map(_is_host, indices)):
            return "a blocking copy of indices to the device"
    if name == "repeat_interleave" and given.get("output_size") is None:
        return "repeat_interleave without output_size"
    return name if name in WAITING else None


class _Operators(TorchDispatchMode):
    def __init__(self, gpu):
        super().__init__()
        self.gpu = gpu

    def __torch_dispatch__(self, operator, types, arguments=(), named=None):
        named, schema = named or {}, operator._schema
        if operator in PINNING:
            return PINNING[operator](arguments[0])
        named = named | {"pin_memory": False} if named.get("pin_memory") else named
        _mapped((leaves := []).append, (arguments, named))
        target = torch.device(named["device"]) if named.get("device") is not None else None
        if not any(isinstance(each, OnGpu) for each in leaves) and (target is None or target.type == "cpu"):
            return operator(*arguments, **named)
        name = schema.name.partition("::")[2]
        given = dict(zip((each.name for each in schema.arguments), arguments, strict=False)) | named
        ends_on_gpu = not given["self"].is_cpu if name == "copy_" else target is None or target.type != "cpu"
        may_mix = name in {"copy_", "_to_copy", *INDEXING} or "ctc_loss" in name
        if not may_mix and any(_is_host(each) and each.ndim for each in leaves):
            raise RuntimeError(f"{operator} is given tensors on the host and on the device")
        if reason := _wait(name, given, ends_on_gpu):
            self.gpu.note(reason)
        held, held_named = _mapped(lambda each: getattr(each, "held", each), (arguments, named))
        held_named = held_named | ({"device": CPU} if target else {})
        if name == "_to_copy":
            held_named.pop("non_blocking", None)
        result = _computed(operator, held, held_named)
        self.gpu.operators[str(operator).removeprefix("aten.")] += 1
        if not ends_on_gpu:
            return result
        _mapped(lambda each: self.gpu.dtypes.add(each.dtype), result)
        result = _mapped(OnGpu, result)
        in_place = any(each.alias_info and each.alias_info.is_write for each in schema.returns)
        return return_and_correct_aliasing(operator, arguments, named, result) if in_place else result


def _computed(operator, arguments, named):
    """An operator's result on the CPU. One that only CUDA has gives zeros of the right shapes."""
    if operator.__name__.startswith(("_use_cudnn", "_use_miopen")):
        return False
    if operator in STAND_INS:
        return STAND_INS[operator](*arguments, **named)
    try:
        return operator(*arguments, **named)
    except NotImplementedError:
        arguments, named = _mapped(lambda each: each.to("meta"), (arguments, named))
        return _mapped(lambda each: torch.zeros_like(each, device=CPU), operator(*arguments, **named))


STAND_INS = {}  # for an operator that only CUDA has, a function that computes it on the CPU


def _plain_attention(query, key, value, attn_mask=None, *rest, **named):
    """Attention by its definition, for a device whose kernels torch cannot choose from without a driver."""
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.zeros_like(attn_mask, dtype=query.dtype).masked_fill(~attn_mask, -torch.inf)
    return torch.ops.aten._scaled_dot_product_attention_math(query, key, value, attn_mask, *rest, **named)[0]


class _CudnnGru(torch.autograd.Function):
    """One launch for a whole sequence. Under autocast it is in fp16, whatever type was asked for, as cuDNN's is."""

    @staticmethod
    def forward(context, gpu, options, *tensors):
        gpu.operators["_cudnn_rnn.default"] += 1
        half = torch.is_autocast_enabled("cuda")
        with _disable_current_modes(), torch.enable_grad():
            context.given = [each.held.detach().requires_grad_() for each in tensors]
            x, before, *weights = (each.half() if half else each for each in context.given)
            context.results = torch.gru(x, before, weights, *options)
        return tuple(OnGpu(each.data) for each in context.results)

    @staticmethod
    def backward(context, *gradients):
        with _disable_current_modes():
            found = torch.autograd.grad(context.results, context.given, [each.held for each in gradients])
        return None, None, *map(OnGpu, found)


class FakeGpu:
    """Inside its block, `cuda` is a device. `waits` has a line for each wait, and `operators` counts the launches."""

    def __init__(self, kind="cuda"):
        self.device = torch.device(kind, 0)
        self.waits, self.operators, self.dtypes = [], Counter(), set()

    def __enter__(self):
        if getattr(torch.backends, self.device.type).is_built():
            pytest.skip(f"a build of torch for {self.device.type} asks its driver for streams in the backward pass")
        with ExitStack() as stack:
            cuda = self.device.type == "cuda"
            stack.enter_context(cuda_without_a_driver(self.device.type))
            stack.enter_context(mock.patch.multiple(OnGpu, device=self.device, is_cuda=cuda, is_mps=not cuda))
            stack.enter_context(mock.patch.object(torch._VF, "gru", self._gru, create=True))
            if not cuda:
                stack.enter_context(mock.patch.object(nn.functional, "scaled_dot_product_attention", _plain_attention))
            stack.callback(torch._C._set_only_lift_cpu_tensors, torch._C._only_lift_cpu_tensors())
            torch._C._set_only_lift_cpu_tensors(True)  # or torch.tensor(..., device=) would copy out of sight
            stack.enter_context(_Operators(self))
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *error):
        return self._stack.__exit__(*error)

    def _gru(self, x, before, *rest):
        if not isinstance(x, OnGpu) or not before.is_floating_point():  # the second is a packed sequence's sizes
            return torch.gru(x, before, *rest)
        return _CudnnGru.apply(self, rest[1:], x, before, *rest[0])

    def note(self, reason):
        node = torch._C._current_autograd_node()
        self.waits.append(f"{reason}, in {node.name()}" if node else f"{reason}, at {_line()}")

    def clear(self):
        """Forget what has been noted, such as the copies of a first step that later ones do not repeat."""
        self.waits.clear(), self.operators.clear(), self.dtypes.clear()

    def place(self, value):
        """A copy of a model or a batch on the device, as the trainer would make it. Making it is not noted."""
        if not isinstance(value, nn.Module):
            moved = apply_to_collection(value, Tensor, lambda each: OnGpu(each.clone()))
            if isinstance(value, (tuple, list)):
                keep_host_copies(moved, value)
            return moved
        moved = {id(each): OnGpu(each.clone()) for each in value.buffers()}
        for each in value.parameters():
            moved[id(each)] = parameter = OnGpu(each.detach().clone()).requires_grad_(each.requires_grad)
            vars(parameter).update(vars(each), _is_param=True)
        model = copy.deepcopy(value, moved)
        if offers(model, SetsUp):
            noted = len(self.waits)
            model.setup(self.device)
            del self.waits[noted:]
        return model

    def step(self, model, batch, optimizers=(), dtype=torch.bfloat16):
        """A forward pass under autocast to `dtype`, the backward pass, and each optimiser's step. Gives the loss."""
        with torch.autocast(self.device.type, dtype, enabled=dtype != torch.float32):
            loss = sum(loss_terms(model(*batch)).values())
        loss.backward()
        for optimizer in optimizers:
            optimizer.step()
        return loss.held
