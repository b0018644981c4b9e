"""Racing one operation against its peers, and the least time that the hardware allows."""

import time
from collections.abc import Callable
from dataclasses import dataclass

import torch

HEADER = (
    "| Operation | Ours | Peers | Speed-up | Over the floor | Difference |\n" + "|---" * 6 + "|"
)


def timed(call):
    """The best of two to five runs. One will do if it takes over 15 seconds."""
    times = []
    while len(times) < 5 and sum(times) < (2 if len(times) > 1 else 15):
        start = time.perf_counter()
        result = call()
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return result, min(times)


@dataclass
class Race:
    """`difference` compares our output with a peer's, and must be within `tolerance`.

    A peer that does only a sample of the work has its time multiplied by `scale`.
    """

    name: str
    ours: Callable
    peers: dict[str, Callable]
    difference: Callable
    tolerance: float
    floor: float | None = None
    scale: float = 1.0

    def _compared(self, ours, theirs, peer):
        difference = self.difference(ours, theirs)
        assert difference <= self.tolerance, f"{self.name}: {peer} differs by {difference}"
        return difference

    def check(self):
        ours = self.ours()
        worst = max(self._compared(ours, run(), peer) for peer, run in self.peers.items())
        return f"{self.name}: agrees to {worst:.1g}"

    def run(self):
        ours, seconds = timed(self.ours)
        times, worst = {}, 0
        for peer, run in self.peers.items():
            theirs, taken = timed(run)
            times[peer], worst = taken * self.scale, max(worst, self._compared(ours, theirs, peer))
        listed = ", ".join(f"{peer} {times[peer]:.3g} s" for peer in sorted(times, key=times.get))
        floor = f"{seconds / self.floor:.2f}x" if self.floor else ""
        ratio = min(times.values()) / seconds
        return (
            f"| {self.name} | {seconds:.3g} s | {listed} | {ratio:.2f}x | {floor} | {worst:.1g} |"
        )


class Floor:
    """A pass must do its multiplications, and read each weight once, as 16 bits."""

    def __init__(self, hf):
        size = 8192 if hf.device.type == "cuda" else 2048
        a, b = torch.randn(2, size, size, device=hf.device, dtype=hf.dtype)
        self.products = 4 * size**3 / timed(lambda: [a @ b for _ in range(4)])[1]
        large = torch.ones(size * 2**16, device=hf.device)
        self.bytes = large.nbytes / timed(large.sum)[1]
        self.blocks = sum(p.numel() for p in hf.model.layers.parameters())
        self.layers, self.head = len(hf.model.layers), hf.lm_head.weight.numel()

    def __str__(self):
        return f"{2 * self.products / 1e9:,.0f} GFLOP/s, {self.bytes / 1e9:,.0f} GB/s"

    def __call__(self, tokens, logits=0, skipped=1):
        """`tokens` through the blocks, and `logits` rows through the unembedding.

        The last block that runs is needed only for the tokens that are read, so it is `skipped`.
        """
        parts = ((self.blocks * (1 - skipped / self.layers), tokens), (self.head, logits))
        return sum(size * max(n / self.products, 2 / self.bytes) for size, n in parts if n)
