"""`device=cuda` on a CPU, with real numbers: some of the memory is called the GPU's, and torch's rules apply to it.

An operator refuses tensors from both sides, numpy refuses the GPU's, and whatever would make the host wait for the GPU
is counted. It judges calls from Python, by the lists below, and not what torch does inside them. The kernels and graphs
are those of fake_cuda.py.
"""

import sys
from collections import Counter
from contextlib import contextmanager
from weakref import WeakSet

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.overrides import TorchFunctionMode

from kleash.models.compute import Compute
from support.fake_cuda import Graph, fake_cuda

GPU = torch.device("cuda", 0)
READ_VALUES = {"item", "tolist", "equal", "allclose", "__bool__", "__int__", "__float__", "__index__", "__contains__"}
SIZED_BY_VALUES = {"nonzero", "argwhere", "masked_select", "unique", "unique_consecutive", "bincount"}
TAKE_BOTH_SIDES = {"_has_compatible_shallow_copy_type", "__set__", "expand_as", "view_as", "reshape_as", "_parse_to"}


def tensors_in(values):
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from tensors_in(value)


class PretendedGPU(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self._memory = WeakSet()
        self.waits = Counter()  # by the file and function of kleash that waited

    def holds(self, tensor):
        return tensor.untyped_storage() in self._memory

    def take(self, result):
        with torch._C.DisableTorchFunction():
            self._memory.update(tensor.untyped_storage() for tensor in tensors_in([result]))
        return result

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = function.__name__, kwargs or {}
        if name == "__get__":
            return self._attribute(function, *args)
        if name in TAKE_BOTH_SIDES or function is torch.device:
            return function(*args, **kwargs)
        if name in ("to", "cpu", "cuda"):
            return self._moved(*args, **kwargs) if name == "to" else self._moved(args[0], name)
        if name == "copy_":
            self._note_copy(*map(self.holds, args[:2]), *args[2:], **kwargs)
            return function(*args, **kwargs)
        if name in ("__getitem__", "__setitem__"):
            is_on_gpu = self._check_indexing(*args)
        else:
            is_on_gpu = self._check_operands(name, args, kwargs)
        if kwargs.get("device") is not None:
            source, is_on_gpu = is_on_gpu, torch.device(kwargs["device"]).type == "cuda"
            if name in ("tensor", "as_tensor") and source != is_on_gpu:
                self._wait()
                function = torch.tensor  # which never shares its source's memory
            kwargs = kwargs | {"device": "cpu"} if is_on_gpu else kwargs
        result = function(*args, **{key: value for key, value in kwargs.items() if key != "pin_memory"})
        return self.take(result) if is_on_gpu else result

    def _attribute(self, getter, tensor):
        value, name = getter(tensor), getattr(getter.__self__, "__name__", "")
        if name not in ("device", "is_cuda", "is_cpu", "grad") or not self.holds(tensor):
            return value
        return self.take(value) if name == "grad" else {"device": GPU, "is_cuda": True, "is_cpu": False}[name]

    def _moved(self, tensor, *args, copy=False, **kwargs):
        device, dtype, non_blocking, _ = torch._C._nn._parse_to(*args, **kwargs)
        source = self.holds(tensor)
        if args and isinstance(args[0], Tensor):
            device = GPU if self.holds(args[0]) else device
        target = device.type == "cuda" if device else source
        self._note_copy(target, source, non_blocking)
        moved = tensor.to("cpu" if target else device, dtype, copy=copy or source != target)
        return self.take(moved) if target else moved

    def _note_copy(self, target, source, non_blocking=False):
        if target != source and not non_blocking:
            self._wait()

    def _check_indexing(self, tensor, index, value=None):
        is_on_gpu, parts = self.holds(tensor), index if isinstance(index, tuple) else (index,)
        for part in parts:
            if isinstance(part, Tensor) and self.holds(part):
                if part.ndim and not is_on_gpu:
                    raise RuntimeError("indices should be either on cpu or on the same device as the indexed tensor")
                must_wait = part.dtype == torch.bool or not part.ndim
            else:  # indices from the host are copied first
                must_wait = is_on_gpu and (isinstance(part, list) or getattr(part, "ndim", 0))
            if must_wait:
                self._wait()
        if isinstance(value, Tensor) and self.holds(value) != is_on_gpu:
            if value.ndim and any(isinstance(part, Tensor | list) for part in parts):
                raise RuntimeError("Expected all tensors to be on the same device, in an assignment by indices")
            self._wait()
        return is_on_gpu

    def _check_operands(self, name, args, kwargs):
        operands = list(tensors_in([*args, *kwargs.values()]))
        on_host = [tensor for tensor in operands if not self.holds(tensor)]
        if len(on_host) == len(operands):
            return False
        if name in ("numpy", "__array__"):
            raise TypeError("can't convert cuda:0 device type tensor to numpy. Use Tensor.cpu() first")
        if any(tensor.ndim and tensor.numel() for tensor in on_host) or (on_host and name in ("cat", "stack")):
            raise RuntimeError(f"Expected all tensors to be on the same device, but {name} got cuda:0 and cpu")
        repeats_by_tensor = name == "repeat_interleave" and len(operands) > 1 and "output_size" not in kwargs
        if name in READ_VALUES or name in SIZED_BY_VALUES or repeats_by_tensor or (name, len(args)) == ("where", 1):
            self._wait()
        return True

    def _wait(self):
        frame = sys._getframe()
        while frame and not frame.f_globals.get("__name__", "").startswith("kleash."):
            frame = frame.f_back
        self.waits[f"{frame.f_globals['__name__']}:{frame.f_code.co_name}" if frame else "elsewhere"] += 1


@contextmanager
def pretended_gpu(patch):
    """One GPU of 80 GiB that has bf16, for this thread. Yields the `PretendedGPU`, and the counts of `fake_cuda`."""
    gpu, is_gpu = PretendedGPU(), vars(Compute)["is_gpu"]

    def around(owner, name, wrapper):
        real = getattr(owner, name)
        patch.setattr(owner, name, lambda *args, **kwargs: wrapper(real, *args, **kwargs))

    def judged(backward, node, *gradients):
        """torch leaves the mode for the backward pass, in which kleash has functions of its own."""
        with gpu:
            return backward(node, *gpu.take(gradients))

    def unjudged(replay, graph):
        with torch._C.DisableTorchFunction():
            replay(graph)

    around(BackwardCFunction, "apply", judged)
    around(Graph, "replay", unjudged)
    around(torch.autocast, "__init__", lambda real, cast, device_type, *args, **more: real(cast, "cpu", *args, **more))
    around(torch, "is_autocast_enabled", lambda real, *_: real("cpu"))
    patch.setattr(torch.cuda, "is_bf16_supported", lambda **_: True)
    patch.setattr("kleash.models.compute.why_no_cuda", lambda **_: None)
    patch.setattr("kleash.cluster.resources.local_gpus", lambda: {"gpu_memory": 80 * 2**30, "has_bf16": True})
    with fake_cuda(patch) as counts, gpu:
        patch.setattr(Compute, "is_gpu", is_gpu)
        yield gpu, counts
