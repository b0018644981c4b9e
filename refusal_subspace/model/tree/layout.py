"""Each distinct prefix token once, in one row, through the user's own modules.

Two things make an ordinary model do that. Its attention modules are pointed at a function that is
registered with ``transformers``, and a hook on each block wakes the branches that begin there.
"""

import copy
import sys
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from ..batch import Tokens, Unsupported
from ..bridges import unwrap
from ..families import Point
from ..jobs import EditTable, Job
from ..network import Network
from ..scope import ACTIVE, Scope
from .attention import Scores, TreeAttention
from .cpu_linear import lend_copies
from .packing import pack
from .replay import Recorder, recorder_for

#: How many decoding steps one recording may serve. Fewer would not repay making it.
STRETCHES = range(6, 65)
#: Not cuDNN's, which builds a plan for each new shape, and every tree has new shapes.
_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def _attend(
    usual: str, module: Any, q: Tensor, k: Tensor, v: Tensor, *mask: Any, **options: Any
) -> Any:
    """The tree's attention, or the ``usual`` one for a thread that is not running a tree."""
    scope = ACTIVE.get()
    if scope is None or scope.tree is None:
        from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

        eager = getattr(sys.modules[type(module).__module__], "eager_attention_forward", None)
        return ALL_ATTENTION_FUNCTIONS.get(usual, eager)(module, q, k, v, *mask, **options)
    tree: TreeLayout = scope.tree
    given = mask[0] if mask else options.get("attention_mask")
    extras = (options.get("s_aux"), options.get("position_bias"), options.get("alibi"))
    if (given is not None and given.numel() > 1) or set(extras) != {None}:
        raise Unsupported("its attention has a bias or sinks")
    softcap = None if usual == "sdpa" else options.get("softcap")  # As in `transformers`.
    scores = Scores(options.get("scaling"), options.get("sliding_window") or None, softcap)
    tree.windows.append(scores.window)
    nodes = []
    for x in (q, k, v):  # Gemma 4 reuses an earlier layer's keys, when fewer nodes were live.
        x, source = x[0].transpose(0, 1), tree.sources.get(x.shape[2])
        nodes.append(x if source is None else x.index_select(0, source.to(x.device)))
    live, (q, k, v) = q.shape[2], nodes
    return tree.attention(tree.layer, q, k, v, live, scores)[None], None


@cache
def _registered(usual: str) -> str:
    from transformers import AttentionInterface

    name = f"refusal_subspace_{usual.replace('flash', 'f')}"  # Models look for "flash" in it.
    AttentionInterface.register(name, partial(_attend, usual))
    return name


def _windows(network: Network) -> list[int | None]:
    """Each layer's sliding window, as the model's own masks would have it."""
    config, layers = network.config, network.family.layers
    window = getattr(config, "sliding_window", None) or None
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * len(layers)
    if other := sorted(set(kinds) - {"full_attention", "sliding_attention"}):
        raise Unsupported(f"it has {' and '.join(other)} layers")
    if not all(hasattr(layer.attention, "config") for layer in layers):
        raise Unsupported("its attention is not the standard kind")
    if layers[0].sites["resid_pre"].stacked:
        raise Unsupported("it has several residual streams")
    return [window if kind == "sliding_attention" else None for kind in kinds[: len(layers)]]


class TreeLayout:
    """One batch as a prefix tree.

    On one GPU, decoding goes in stretches of passes that differ only in the contents of their
    tensors, so that one recording serves them all. A job that finishes rides along unread until
    its stretch ends.

    Attributes:
        sources: For each number of live nodes, the live node that stands for every node.
    """

    owns_activations, bridged = True, False

    def __init__(
        self,
        network: Network,
        jobs: Sequence[Job],
        edits: EditTable,
        new_tokens: int,
        recorders: dict[torch.device, Recorder],
    ) -> None:
        self._expected_windows = _windows(network)
        tree = pack(jobs, edits.first_layers(len(network.family.layers)))
        self._network, self._device, self._jobs = network, network.device, jobs
        self._next = np.array([len(job.tokens) for job in jobs])
        self.attention = TreeAttention(tree, max(new_tokens - 1, 0), self._device)
        self.paths = tree.paths
        owner = np.zeros_like(tree.token)
        owner[np.concatenate(self.paths)] = np.arange(len(jobs)).repeat(self._next)
        self.tokens = Tokens(tree.edit, owner)
        self._ids, self._positions, self._stand_in = self._tensors(
            tree.token, tree.position, tree.stand_in
        )
        # A mask with four axes is passed on as it is, so `transformers` builds none.
        self._mask = torch.zeros(1, 1, 1, 1, dtype=network.embedding.dtype, device=self._device)
        self._start: np.ndarray | None = tree.start if tree.start.any() else None
        self.sources: dict[int, Tensor] = {}
        self.windows: list[int | None] = []
        self.layer, self._live = 0, len(tree.token)
        self._needed: Tensor | None = None
        replayable = new_tokens and edits.replayable
        self._recorder = recorder_for(network, recorders) if replayable else None
        self._replay: Callable[[], Tensor] | None = None
        self._unplanned, self._steps, self._step = new_tokens - 1, 1, 0
        self._unfinished: np.ndarray | None = None

    def _tensors(self, *arrays: np.ndarray) -> list[Tensor]:
        return [torch.tensor(array, device=self._device) for array in arrays]

    def install(self, scope: Scope, last: int | None, read: np.ndarray) -> None:
        layers, configs = self._network.family.layers, {}
        self._scope, scope.tree = scope, self
        lend_copies(self._network, scope)
        for layer in layers:
            state = vars(unwrap(layer.attention))
            if id(config := state["config"]) not in configs:
                configs[id(config)] = ours = copy.copy(config)
                ours._attn_implementation = _registered(config._attn_implementation or "eager")
            scope.set(state, "config", configs[id(config)])
            scope.hook(layer.sites["resid_pre"], self._enter)
        if last is not None and last >= 0 and (mlp := layers[last].mlp) is not None:
            (self._needed,), width = self._tensors(read), self._network.family.d_model
            scope.hook(Point(mlp, last, width, is_input=True), self._only_needed)
            scope.hook(Point(mlp, last, width), self._only_needed)

    def resolve(self, index: Tensor) -> Tensor:
        source = self.sources.get(self._live)
        return index if source is None else source.to(index.device)[index]

    def _enter(self, point: Point, _: object, *io: Any) -> Any:
        """Wake the branches that begin at this block, as copies of their stand-ins."""
        if ACTIVE.get() is not self._scope:
            return None
        self.layer = point.layer
        if self._start is None:
            return None
        x, total = point.tensor(*io), len(self._start)
        live = int(np.searchsorted(self._start, point.layer, side="right"))
        if live != x.shape[1]:
            nodes = torch.arange(total, device=self._device)
            x, self._live = x[:, self.resolve(nodes[:live]).to(x.device)], live
            if live < total:
                self.sources[live] = torch.where(nodes < live, nodes, self._stand_in)

        def cut(value: Any) -> Any:
            """Positions, rotations and per-layer inputs are given for every node."""
            if isinstance(value, tuple):
                return tuple(map(cut, value))
            by_node = isinstance(value, Tensor) and value.shape[:2] == (1, total)
            return value[:, :live] if by_node else value

        args, kwargs = point.replaced(x, *io)
        return cut(args), {name: cut(value) for name, value in kwargs.items()}

    def _only_needed(self, point: Point, _: object, *io: Any) -> Any:
        """In the last block that runs, only the tokens that are read need the MLP."""
        if ACTIVE.get() is not self._scope or self._needed is None:
            return None
        x = point.tensor(*io)
        index = self.resolve(self._needed).unique().to(x.device)
        if point.is_input:
            return point.replaced(x[:, index], *io)
        return point.replaced(x.new_zeros(1, self._live, point.width).index_copy_(1, index, x), *io)

    def forward(self, keep: Int[np.ndarray, " row"] | None) -> Float[Tensor, "row vocab"]:
        if keep is not None:
            (self._keep,) = self._tensors(keep)
        self.attention.forget_masks()
        run = partial(
            self._network.hf,
            input_ids=self._ids[None],
            position_ids=self._positions[None],
            attention_mask=self._mask,
            logits_to_keep=self._keep,
            use_cache=False,
            output_attentions=False,
            output_hidden_states=False,
            return_dict=True,
        )
        with sdpa_kernel(_KERNELS) if self._device.type == "cuda" else nullcontext():
            # A stretch's first pass runs as usual, and so puts every constant on the device.
            if self._step == 1 and self._recorder:
                self._replay = self._recorder.record(lambda: run().logits[0])
                self.attention.forget_masks()
            if self._replay:
                logits = self._replay()
            else:
                self.windows = []
                logits = run().logits[0]
                if self.windows != self._expected_windows:
                    raise Unsupported("its attention is not the standard kind")
        return logits if self._unfinished is None else logits[self._unfinished]

    def extend(self, jobs: np.ndarray, tokens: np.ndarray) -> None:
        self._step += 1
        if self._step == self._steps:
            self._begin_stretch(jobs, tokens)
            return
        rows, ids = np.searchsorted(self.tokens.job, jobs), np.zeros_like(self.tokens.job)
        ids[rows], self._unfinished = tokens, rows if len(rows) < len(ids) else None
        self._ids.copy_(torch.as_tensor(ids))
        self._positions += 1
        self.attention.tick(self._device)

    def _begin_stretch(self, jobs: np.ndarray, tokens: np.ndarray) -> None:
        position = self._next[jobs]
        recording = self._recorder and self._recorder.works
        most = min(self._unplanned, STRETCHES.stop - 1 if recording else 1)
        edits = np.array(
            [self._jobs[j].edits[p : p + most] for j, p in zip(jobs, position, strict=True)]
        )
        steady = int((edits == edits[:, :1]).all(0).cumprod().sum())
        self._steps, self._step = steady if steady in STRETCHES else 1, 0
        self._next[jobs] += self._steps
        self._unplanned -= self._steps
        self.attention.advance(jobs, position, self._steps)
        self.tokens = Tokens(edits[:, 0], jobs)
        self._ids, self._positions, self._keep = self._tensors(
            tokens, position, np.arange(len(jobs))
        )
        self._start = self._needed = self._replay = self._unfinished = None
        self.sources = {}
