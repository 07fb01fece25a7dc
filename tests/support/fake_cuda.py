"""Stand-ins for the CUDA calls in models/cuda/, so that all of kleash's GPU code runs on a CPU.

The kernels follow the contracts of torch's own, and refuse what those refuse. A graph replays the recorded operators
on the recorded tensors, as a CUDA graph does: Python values are frozen in it, and a tensor that moves is left behind.
None of this shows that the real kernels behave so, nor how fast they are.
"""

from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from kleash.models.compute import Compute

aten = torch.ops.aten
WAITS_FOR_THE_DEVICE = {aten._local_scalar_dense, aten.nonzero, aten.masked_select, aten.equal, aten._unique2}


def _attention_weights(query, key, is_causal, scale, left):
    """[heads, queries, keys], with the mask aligned at the end."""
    key = key.repeat_interleave(query.shape[1] // key.shape[1], 1)
    scores = torch.einsum("qhw,khw->hqk", query, key) * (scale or query.shape[-1] ** -0.5)
    distance = (torch.arange(len(query)) + len(key) - len(query))[:, None] - torch.arange(len(key))
    hidden = (is_causal & (distance < 0)) | (distance > (len(key) if left is None else left))
    return scores.masked_fill(hidden, -torch.inf).softmax(-1)


def _sequences(query_starts, key_starts):
    queries, keys = query_starts.tolist(), key_starts.tolist()
    for row in range(len(queries) - 1):
        yield slice(*queries[row : row + 2]), slice(*keys[row : row + 2])


def flash_forward(query, key, value, query_starts, key_starts, most_queries, most_keys, _, is_causal, __, **options):
    left = options.get("window_size_left")
    assert {query.dtype, key.dtype, value.dtype} == {torch.bfloat16}
    assert {query_starts.dtype, key_starts.dtype} == {torch.int32}
    assert (query_starts.diff().max() <= most_queries, key_starts.diff().max() <= most_keys) == (True, True)
    assert (query_starts[-1], key_starts[-1] <= len(key)) == (len(query), True)
    if query.shape[-1] % 8:
        raise RuntimeError("head_size must be a multiple of 8")
    outputs = torch.empty_like(query)
    for asking, seen in _sequences(query_starts, key_starts):
        weights = _attention_weights(query[asking].float(), key[seen].float(), is_causal, options.get("scale"), left)
        values = value[seen].float().repeat_interleave(query.shape[1] // key.shape[1], 1)
        outputs[asking] = torch.einsum("hqk,khw->qhw", weights, values)
    return outputs, *(torch.empty(0) for _ in range(4))


def flash_backward(outer, query, key, value, _, __, query_starts, key_starts, *others, **options):
    is_causal, scale = others[3], options.get("scale") or query.shape[-1] ** -0.5
    gradients, groups = [torch.zeros_like(part) for part in (query, key, value)], query.shape[1] // key.shape[1]
    for asking, seen in _sequences(query_starts, key_starts):
        own_query, own_outer = query[asking].float(), outer[asking].float()
        keys, values = (part[seen].float().repeat_interleave(groups, 1) for part in (key, value))
        weights = _attention_weights(own_query, keys, is_causal, scale, options.get("window_size_left"))
        of_weights = torch.einsum("qhw,khw->hqk", own_outer, values)
        of_scores = scale * weights * (of_weights - (weights * of_weights).sum(-1, keepdim=True))
        gradients[0][asking] = torch.einsum("hqk,khw->qhw", of_scores, keys)
        for gradient, factors in zip(gradients[1:], [(of_scores, own_query), (weights, own_outer)], strict=True):
            gradient[seen] = torch.einsum("hqk,qhw->khw", *factors).unflatten(1, (-1, groups)).sum(2)
    return tuple(gradients)


def product(left, right, out_dtype):
    assert (left.dtype, right.dtype, out_dtype) == (torch.bfloat16, torch.bfloat16, torch.float32)
    return left.float() @ right.float()


class NoWaiting(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        masks = [part for part in tree_leaves(args[1:2]) if torch.is_tensor(part) and part.dtype == torch.bool]
        if operator.overloadpacket in WAITS_FOR_THE_DEVICE or (operator.overloadpacket is aten.index and masks):
            raise RuntimeError(f"called a synchronizing CUDA operation: {operator}")
        if operator.overloadpacket is aten.lift_fresh and args[0].ndim:
            raise RuntimeError("called a synchronizing CUDA operation: a copy from the host")
        return self.run(operator, args, kwargs or {})

    def run(self, operator, args, kwargs):
        return operator(*args, **kwargs)


class Graph(NoWaiting):
    def __init__(self, counts):
        super().__init__()
        self._operations, self._counts = [], counts

    def run(self, operator, args, kwargs):
        """While it is being recorded, a graph changes nothing."""
        outputs = args[0] if operator._schema.is_mutable else operator(*args, **kwargs)
        if not operator.is_view:
            self._operations.append(tree_map_only(torch.Tensor, torch.Tensor.detach, (operator, args, kwargs, outputs)))
        return outputs

    def replay(self):
        self._counts.replays += 1
        for operator, args, kwargs, outputs in self._operations:
            results = operator(*args, **kwargs)
            for output, result in zip(tree_leaves(outputs), tree_leaves(results), strict=True):
                if torch.is_tensor(output) and output.data_ptr() != result.data_ptr():
                    output.copy_(result)


@contextmanager
def fake_cuda(monkeypatch):
    """Yields the counts of graphs and of their replays."""
    counts, watching = SimpleNamespace(graphs=0, replays=0), []

    def new_graph():
        counts.graphs += 1
        return Graph(counts)

    def set_sync_debug_mode(mode):
        watching.append(NoWaiting().__enter__()) if mode == "error" else watching.pop().__exit__(None, None, None)

    stream = SimpleNamespace(wait_stream=lambda _: None)
    calls = {
        **dict.fromkeys(["Stream", "current_stream"], lambda: stream),
        **dict.fromkeys(["graph_pool_handle", "get_sync_debug_mode"], lambda: 0),
        "stream": lambda _: nullcontext(),
        "CUDAGraph": new_graph,
        "graph": lambda graph, *_, **__: graph,
        "set_sync_debug_mode": set_sync_debug_mode,
    }
    monkeypatch.setattr("kleash.models.cuda.graphs.torch", SimpleNamespace(cuda=SimpleNamespace(**calls)))
    monkeypatch.setattr(Compute, "is_gpu", True)
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_flash_attention_forward", flash_forward, "CPU")
        library.impl("_flash_attention_backward", flash_backward, "CPU")
        library.impl("mm.dtype", product, "CPU")
        library.impl("bmm.dtype", product, "CPU")
        yield counts
