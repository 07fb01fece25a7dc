"""CUDA graphs: record the kernels of a step once, and launch them all with one call."""

from collections.abc import Callable

import torch

Launch = Callable[[], None]  # queues work on the GPU


class GraphRecorder:
    """Its graphs share their scratch memory, so a step must leave its results in tensors that were there before."""

    def __init__(self) -> None:
        self._memory = torch.cuda.graph_pool_handle()
        self._stream = torch.cuda.Stream()

    def record(self, step: Launch, load_inputs: Launch) -> Launch:
        """Returns what replays `step` on the same tensors. Warming up runs the step, so load the inputs again after."""
        graph, usual = torch.cuda.CUDAGraph(), torch.cuda.current_stream()
        self._stream.wait_stream(usual)
        try:
            with torch.cuda.stream(self._stream):
                load_inputs()
                step()  # compiles, and lets the libraries allocate
                load_inputs()
                _run_without_reading_back(step)
                load_inputs()
                with torch.cuda.graph(graph, self._memory, self._stream, capture_error_mode="thread_local"):
                    step()
        finally:
            usual.wait_stream(self._stream)
        return graph.replay


def _run_without_reading_back(step: Launch) -> None:
    """A step that waits for the GPU can't be recorded. Here it is a plain error; in a capture, a broken stream."""
    before = torch.cuda.get_sync_debug_mode()
    torch.cuda.set_sync_debug_mode("error")
    try:
        step()
    finally:
        torch.cuda.set_sync_debug_mode(before)
