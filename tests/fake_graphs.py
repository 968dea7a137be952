"""Stand-ins on the CPU for two things that only a GPU has: variable-length flash attention, and CUDA graphs.

Each is as strict as the real one. The attention leaves NaN wherever the kernel leaves memory unwritten. A graph replays
operators on the very tensors that they were recorded with, runs no Python, and has no effect while it is recorded.
"""

from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from itertools import pairwise
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from whisper_train.nn import graphs
from whisper_train.nn.backends import dispatch, gpu


def _clips(query, key, own, theirs, most, most_keys, causal, scale):
    """For each clip that is not empty: its queries, its keys, and its (heads, queries, keys) weights."""
    assert own.dtype == theirs.dtype == torch.int32 and len(own) == len(theirs) and query.stride(2) == 1
    for rows, seen in zip(pairwise(own.tolist()), pairwise(theirs.tolist()), strict=True):
        count, count_of_keys = rows[1] - rows[0], seen[1] - seen[0]
        assert 0 <= count <= most and 0 <= count_of_keys <= most_keys and bool(count) == bool(count_of_keys)
        rows, seen = slice(*rows), slice(*seen)
        scores = scale * torch.einsum("qhw,khw->hqk", query[rows].float(), key[seen].float())
        if scores.numel():
            yield (
                rows,
                seen,
                (scores + torch.full_like(scores, -torch.inf).triu(1) if causal else scores).softmax(dim=2),
            )


def _forward(query, key, value, own, theirs, most, most_keys, dropout, causal, debug, *, scale, **_):
    result = torch.full_like(query, torch.nan)
    for rows, seen, weights in _clips(query, key, own, theirs, most, most_keys, causal, scale):
        result[rows] = torch.einsum("hqk,khw->qhw", weights, value[seen].float())
    return result, torch.zeros(query.shape[1], len(query)), torch.zeros(2), torch.zeros(()), torch.zeros(0)


def _backward(
    upstream, query, key, value, result, sums, own, theirs, most, most_keys, dropout, causal, *_, scale, **__
):
    of_query, of_key, of_value = (torch.full_like(each, torch.nan) for each in (query, key, value))
    for rows, seen, weights in _clips(query, key, own, theirs, most, most_keys, causal, scale):
        of_value[seen] = torch.einsum("hqk,qhw->khw", weights, upstream[rows].float())
        scores = torch.einsum("qhw,khw->hqk", upstream[rows].float(), value[seen].float())
        scores = scale * weights * (scores - (scores * weights).sum(dim=2, keepdim=True))
        of_query[rows] = torch.einsum("hqk,khw->qhw", scores, key[seen].float())
        of_key[seen] = torch.einsum("hqk,qhw->khw", scores, query[rows].float())
    return of_query, of_key, of_value


@contextmanager
def flash_attention():
    """Inside the block, models take the attention of a GPU, and none of the CPU's own backends."""
    with torch.library._scoped_library("aten", "IMPL") as library, ExitStack() as stack:
        library.impl("_flash_attention_forward", _forward, "CPU")
        library.impl("_flash_attention_backward", _backward, "CPU")
        stack.enter_context(mock.patch.object(gpu, "has_flash", lambda *_: True))
        stack.enter_context(mock.patch.object(dispatch, "is_cpu_training", lambda _: False))
        yield


class Graph(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls, self.overwritten, self.replays = [], [], 0

    def __torch_dispatch__(self, operator, types, arguments=(), named=None):
        given = dict(zip((each.name for each in operator._schema.arguments), arguments, strict=False)) | (named or {})
        written = [each.name for each in operator._schema.arguments if each.alias_info and each.alias_info.is_write]
        if torch.Tag.inplace_view not in operator.tags:
            self.overwritten += [(each, each.clone()) for name in written for each in tree_leaves(given[name])]
        result = operator(*arguments, **named or {})
        if not operator.is_view and torch.Tag.inplace_view not in operator.tags:
            # Aliases, since a tensor's shape may still be changed in place, and a gradient may be dropped.
            kept = torch.utils._pytree.tree_map_only(torch.Tensor, torch.Tensor.detach, (arguments, result))
            self.calls.append((partial(operator, *kept[0], **named or {}), [] if written else tree_leaves(kept[1])))
        return result

    def pool(self):
        return self

    @torch.no_grad()
    @torch.autocast("cpu", enabled=False)
    def replay(self):
        self.replays += 1
        for call, results in self.calls:
            for result, new in zip(results, tree_leaves(call()), strict=False):
                if torch.is_tensor(result):
                    result.copy_(new)


@contextmanager
def cuda_graphs(crowded=False):
    """Inside the block, a CPU records graphs. Gives the list of those recorded."""
    recorded = []

    def record(function, device, purpose, pool=None, generator=None):
        states = [(each, each.get_state()) for each in (torch.default_generator, generator) if each]
        with Graph() as graph:
            result = function()
        for tensor, before in reversed(graph.overwritten):
            tensor.data.copy_(before)
        for each, state in states:
            each.set_state(state)
        graph.overwritten.clear(), recorded.append(graph)
        return graph, result

    changes = {"record": record, "can_record": lambda _: True, "warming_up": lambda *_: nullcontext()}
    changes |= {"held_by_graphs": lambda _: 0, "is_crowded": lambda *_: crowded}
    with mock.patch.multiple(graphs, **changes):
        yield recorded
