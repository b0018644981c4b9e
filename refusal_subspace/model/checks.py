"""Small runs, on first use, that find out what can be done right on a model.

``tree`` and ``ablation`` give the reason why that would be wrong, or an empty text.
"""

from collections.abc import Sequence
from contextvars import copy_context
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from ..values.changes import Call
from ..values.edits import Positions, Step
from ..values.space import WRITES
from .batch import Batch, Layout, NonFinite, Unsupported
from .families import Point
from .jobs import EditTable, Request, Result
from .network import Network
from .padded import PaddedLayout

#: A coordinate is massive at this many times the median size.
_MASSIVE = 500
_A, _B = np.array([[3, 11, 7, 5, 13], [3, 11, 17, 2, 19]])


def out_of_memory(error: BaseException) -> bool:
    """Whether an error is any allocator's way of saying so."""
    phrases = ("out of memory", "can't allocate memory", "not enough memory")
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or any(
        phrase in str(error) for phrase in phrases
    )


def _run(
    network: Network,
    inputs: Sequence[tuple[np.ndarray, tuple[Step, ...]]],
    reads: Sequence[Point],
    *,
    tree: bool = False,
    bridged: bool = False,
    logits: bool = False,
    positions: Positions = -1,
) -> Result:
    edits, request = EditTable(), Request("resid_post", positions=positions)
    if logits:
        request = replace(request, readout=lambda x, _: x.float())
    jobs = [edits.job(ids % network.d_vocab, len(ids), steps) for ids, steps in inputs]
    layout: Layout = PaddedLayout(network, jobs, 0)
    layout.bridged &= bridged
    if tree:
        from .tree import TreeLayout

        layout = TreeLayout(network, jobs, edits, 0, {})
    batch = Batch(network, layout, jobs, np.arange(len(jobs)), edits, request, reads)
    return copy_context().run(batch.run)


def _differ(network: Network, ours: Tensor, theirs: Tensor) -> bool:
    tolerance = 1e-3 if network.embedding.element_size() > 2 else 0.1
    return not (ours.float() - theirs.float()).norm() <= tolerance * theirs.float().norm()


def tree(network: Network) -> str:
    """Does the tree reproduce a plain pass, on a batch that branches in tokens and in edits?"""
    n, change = len(network.family.layers), Call(lambda x: x + x.flip(-1) / 2)
    try:
        inputs: list[tuple[np.ndarray, tuple[Step, ...]]] = [(_A, ()), (_B, ())]
        for layer in (n // 2, n - 1):
            sites = [s for s in ("resid_pre", WRITES, "z") if layer in network.family.having(s)]
            inputs.append((_B, tuple(Step(site, (layer,), change) for site in sites)))
        reads = network.family.points("resid_post", (n - 1,))
        ours = _run(network, inputs, reads, logits=True, tree=True)
        theirs = _run(network, inputs, reads, logits=True, bridged=True)
    except Exception as error:  # Whatever an unknown architecture makes of the tree.
        if out_of_memory(error):
            raise
        return str(error) if isinstance(error, Unsupported) else f"the tree raised {error!r:.200}"
    wrong = _differ(network, ours.scores, theirs.scores)
    wrong |= _differ(network, ours.captured, theirs.captured)
    return "the tree does not reproduce its forward pass" * wrong


def finite(network: Network) -> bool:
    """Whether a pass gives finite logits."""
    try:
        return bool(_run(network, [(_A[:2], ())], [], logits=True))
    except NonFinite:
        return False


def pads(network: Network) -> bool:
    """Whether padding leaves a prompt's results alone. A recurrent layer may not heed the mask."""
    if len(network.family.having("z")) == len(network.family.layers):
        return True
    if network.findings.pads is None and network.checkable:
        batches = ([_A[:2]], [_A[:2], _B])
        alone, beside = (
            _run(network, [(ids, ()) for ids in b], [], logits=True).scores[0] for b in batches
        )
        network.findings.pads = not _differ(network, beside, alone)
    return bool(network.findings.pads)


def massive(network: Network, opening: np.ndarray) -> tuple[int, ...]:
    """The two largest coordinates of the stream over a prompt's first tokens, if they are massive.

    Sparing more than two began to leave refusals in place.
    """
    reads = network.family.points("resid_pre", None)
    size = _run(network, [(opening, ())], reads, positions=None).captured.float().abs()
    times = size.amax(0) / size.transpose(0, 1).flatten(1).median(1, True).values.clamp(min=1e-9)
    largest = times.amax(0).topk(2)
    return tuple(sorted(largest.indices[largest.values >= _MASSIVE].tolist()))


def _pair_up(x: Tensor) -> Tensor:
    x[:, 1::2] = x[:, :-1:2]
    return x


def ablation(network: Network) -> str:
    """Does clearing every known writer clear the stream?

    The subspace that is cleared holds the differences between neighbouring coordinates. Equal
    numbers stay equal under sums in any dtype, so rounding cannot hide a small writer.
    """
    family = network.family
    steps = tuple(Step(site, None, Call(_pair_up)) for site in ("resid_pre", WRITES))
    reads = [*family.points("resid_post", None), *filter(None, [family.final])]
    stream = _run(network, [(_A, steps)], reads).captured[0].float()
    left = (stream - _pair_up(stream.clone())).norm(dim=-1) / stream.norm(dim=-1)
    for point, share in zip(reads, left, strict=True):
        if share > 1e-4:
            return f"layer {point.layer} changes the stream in a way that the library does not know"
    return ""
