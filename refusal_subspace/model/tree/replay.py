"""Record a decoding pass as a CUDA graph, and replay it without Python.

A pass launches over a thousand small kernels, and launching them takes longer than running them.
"""

import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor

from ..network import Network


@contextmanager
def _no_waiting() -> Iterator[None]:
    """Raise in place of any wait for the GPU. CUDA's own error would leave the stream broken."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode(before)


class Recorder:
    """Records passes of one model. Only the latest recording may be replayed.

    Attributes:
        works: False once a pass has branched on a tensor's value, as dynamic rotary scaling and
            some mixtures of experts do.
    """

    def __init__(self, device: torch.device) -> None:
        self.works = True
        self._stream = torch.cuda.Stream(device)
        self._latest: torch.cuda.CUDAGraph | None = None  # Kept so that its memory is reused.

    def record(self, run: Callable[[], Tensor]) -> Callable[[], Tensor] | None:
        """A quicker ``run``, which returns the same tensor each time. Recording runs nothing."""
        graph = torch.cuda.CUDAGraph()
        try:
            with torch.cuda.stream(self._stream), ExitStack() as capturing:
                graph.capture_begin(self._latest.pool() if self._latest else None, "thread_local")
                capturing.callback(graph.capture_end)
                with _no_waiting():
                    output = run()
        except RuntimeError as error:
            self.works = isinstance(error, torch.OutOfMemoryError)
            return None
        self._latest = graph

        def replay() -> Tensor:
            graph.replay()
            return output

        return replay


def recorder_for(network: Network, recorders: dict[torch.device, Recorder]) -> Recorder | None:
    """Decoding can be recorded where the whole model is on one GPU."""
    device = network.device
    owned = (p for module in network.modules for p in module._parameters.values())
    if device.type != "cuda" or any(p is not None and p.device != device for p in owned):
        return None
    return recorders.get(device) or recorders.setdefault(device, Recorder(device))
