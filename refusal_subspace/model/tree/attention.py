"""Fused attention over a prefix tree, with a preallocated cache.

The model computes one flat row of distinct tokens. Only attention needs structure: it gathers that
row into lanes (see ``packing``), and lanes of like size form a group, which is one call to
``scaled_dot_product_attention``. Decoding writes each new key into its lane's next free slot, so
the cache is never copied.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from einops import rearrange, repeat
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

from ...values.devices import OnDevice
from .packing import Lane, Tree, lanes

#: Narrow lanes compute fewer masked scores; wide ones read the keys that they share fewer times.
#: Only a CPU's pass over the prompts is bound by the arithmetic.
NARROW, WIDE = 32, 192


@dataclass(frozen=True)
class Scores:
    """How a layer turns queries and keys into scores."""

    scale: float | None
    window: int | None
    softcap: float | None


def _pad(rows: Sequence[Sequence[int]], width: int | None = None) -> Int[np.ndarray, "row width"]:
    padded = np.full((len(rows), width or max(1, *map(len, rows))), -1)
    for target, row in zip(padded, rows, strict=True):
        target[: len(row)] = row
    return padded


class LaneGroup:
    """Lanes of like size, padded to one shape. ``-1`` marks padding."""

    def __init__(self, members: list[Lane], tree: Tree, decodes: bool) -> None:
        self.lanes, self.decodes = members, decodes
        self.fill = np.array([len(lane.nodes) for lane in members])
        self.slots = max(lane.slots for lane in members)
        nodes = _pad([lane.nodes for lane in members], self.slots)
        self.first = np.where(nodes < 0, len(tree.order), tree.first[nodes])
        self.last, self.position = tree.last[nodes], tree.position[nodes]
        keys = nodes[:, : self.fill.max()]
        self.cache: dict[tuple[int, str], Tensor] = {}
        self.masks: dict[object, Tensor] = {}
        # A lane with one job is an ordinary sequence, for which the causal kernel skips half.
        self.chain = all(len(x.jobs) == 1 and 2 * x.inherited < x.slots for x in members)
        self.whole = self.chain and len(tree.paths) == 1
        queries = keys if self.chain else _pad([x.nodes[x.inherited :] for x in members])
        ranks = tree.first[queries]
        if self.chain:
            ranks[:] = tree.rank[[lane.jobs[0] for lane in members]][:, None]
        self._ask(queries, ranks=ranks, positions=tree.position[queries], keys=keys)

    def _ask(self, queries: np.ndarray, **arrays: np.ndarray) -> None:
        """Set up a pass. ``ranks`` and ``positions`` are the queries'."""
        self.queries, self.width = queries, int(self.fill.max())
        arrays |= {"queries": queries, "first": self.first, "last": self.last, "at": self.position}
        self._on = {name: OnDevice(np.maximum(a, 0, order="C")) for name, a in arrays.items()}
        self._folds: dict[tuple[int, torch.device], Tensor] = {}

    def advance(
        self, row_of_job: np.ndarray, rank: np.ndarray, position: np.ndarray, steps: int
    ) -> None:
        """Give each unfinished job ``steps`` new slots. ``rank`` and ``position`` are by row."""
        queries = _pad([[r for r in row_of_job[x.jobs].tolist() if r >= 0] for x in self.lanes])
        lane, column = (queries >= 0).nonzero()
        row, slot = queries[lane, column], self.fill[lane] + column * steps
        ahead = np.arange(steps)[:, None]
        self.first[lane, slot + ahead] = self.last[lane, slot + ahead] = rank[row]
        self.position[lane, slot + ahead] = position[row] + ahead
        self.fill = self.fill + (queries >= 0).sum(1) * steps
        self.chain = self.whole = False
        writes = np.stack([lane, slot, row])
        self._ask(queries, ranks=rank[queries], positions=position[queries], writes=writes)

    def tick(self, device: torch.device) -> None:
        """Move every job on to its next slot, in the tensors that a recorded pass reads."""
        self._on["writes"][device][1].add_(1)
        self._on["positions"][device].add_(1)

    def _mask(self, window: int | None, groups: int, like: Tensor) -> Tensor:
        key, device = (window, groups, like.device, like.dtype), like.device
        if key not in self.masks:
            first = self._on["first"][device][:, None, : self.width]
            last = self._on["last"][device][:, None, : self.width]
            rank = self._on["ranks"][device][..., None]
            back = self._on["positions"][device][..., None]
            back = back - self._on["at"][device][:, None, : self.width]
            seen = (first <= rank) & (rank <= last) & (back >= 0) & (back < (window or 2**62))
            mask = like.new_zeros(seen.shape).masked_fill_(~seen, torch.finfo(like.dtype).min / 2)
            # CUDA's kernel would copy the mask in every layer unless its rows are aligned.
            aligned = pad(mask, (0, -mask.shape[-1] % 16))
            aligned = repeat(aligned, "lane q k -> lane 1 (q g) k", g=groups)
            self.masks[key] = aligned[..., : mask.shape[-1]]
        return self.masks[key]

    def _gather(
        self, x: Float[Tensor, "token head d"], name: str
    ) -> Float[Tensor, "lane head slot d"]:
        if self.whole:
            return x[None].transpose(1, 2)
        index = self._on[name][x.device]
        return x.index_select(0, index.view(-1)).view(*index.shape, *x.shape[1:]).transpose(1, 2)

    def _folded(self, q: Float[Tensor, "token head d"], kv: int) -> Float[Tensor, "lane kv qg d"]:
        """Query heads that share a key head become extra queries, so keys are never repeated."""
        if (kv, q.device) not in self._folds:
            rows = self._on["queries"][q.device][:, None] * kv
            self._folds[kv, q.device] = rows + torch.arange(kv, device=q.device)[:, None]
        rows = self._folds[kv, q.device]
        gathered = q.reshape(len(q) * kv, -1).index_select(0, rows.view(-1))
        return gathered.view(len(rows), kv, -1, q.shape[-1])

    def attend(
        self, layer: int, q: Tensor, k: Tensor, v: Tensor, scores: Scores
    ) -> Float[Tensor, "lane_and_query head d_head"]:
        """Attention for every query slot, padding included."""
        heads, kv, seen = q.shape[1], k.shape[1], []
        for key, x in (((layer, "k"), k), ((layer, "v"), v)):
            if "writes" in self._on:
                lane, slot, row = self._on["writes"][x.device]
                self.cache[key][lane, :, slot] = x[row]
                seen.append(self.cache[key][:, :, : self.width])
            else:
                seen.append(self._gather(x, "keys"))
                if self.decodes:
                    self.cache[key] = pad(seen[-1], (0, 0, 0, self.slots - self.width))
        k, v = seen
        if self.chain and (scores.window or self.width) >= self.width and not scores.softcap:
            q = self._gather(q, "queries")
            z = scaled_dot_product_attention(
                q, k, v, is_causal=True, scale=scores.scale, enable_gqa=heads > kv
            )
            return z.transpose(1, 2).flatten(0, 1)
        q, mask = self._folded(q, kv), self._mask(scores.window, heads // kv, q)
        if scores.softcap:
            logits = q @ k.mT * (scores.scale or q.shape[-1] ** -0.5)
            logits = scores.softcap * (logits / scores.softcap).tanh() + mask
            z = logits.softmax(-1, dtype=torch.float32).to(v.dtype) @ v
        else:
            z = scaled_dot_product_attention(q, k, v, attn_mask=mask, scale=scores.scale)
        return rearrange(z, "lane kv (q g) d -> (lane q) (kv g) d", g=heads // kv)


class TreeAttention:
    """Attention for one batch, from its prompts to the end of its replies."""

    def __init__(self, tree: Tree, reply_slots: int, device: torch.device) -> None:
        sizes: dict[int, list[Lane]] = {}
        width = NARROW if device.type == "cpu" and not reply_slots else WIDE
        for lane in lanes(tree, reply_slots, width):
            size = round(math.log(max(lane.slots / (1.5 * width), 1), 1.25))
            sizes.setdefault(size, []).append(lane)
        self._groups = [LaneGroup(members, tree, reply_slots > 0) for members in sizes.values()]
        self._rank = tree.rank
        self._locate()

    def _locate(self) -> None:
        """Find each token's answer among the groups' padded outputs."""
        self._live = [group for group in self._groups if (group.queries >= 0).any()]
        asked = np.concatenate([group.queries.ravel() for group in self._live])
        token, where = np.unique(asked, return_index=True)
        self._answers = OnDevice(where[token >= 0])

    def advance(
        self, jobs: Int[np.ndarray, " row"], position: Int[np.ndarray, " row"], steps: int
    ) -> None:
        """Prepare for ``steps`` passes of one shape, each with a new token in each of ``jobs``."""
        row_of_job = np.full(len(self._rank), -1)
        row_of_job[jobs] = np.arange(len(jobs))
        for group in self._groups:
            group.advance(row_of_job, self._rank[jobs], position, steps)
        self._locate()

    def tick(self, device: torch.device) -> None:
        """Prepare for the next of those passes."""
        for group in self._live:
            group.tick(device)

    def forget_masks(self) -> None:
        """Masks last for one pass."""
        for group in self._live:
            group.masks.clear()

    def __call__(
        self,
        layer: int,
        q: Float[Tensor, "node head d_head"],
        k: Float[Tensor, "node kv_head d_head"],
        v: Float[Tensor, "node kv_head d_value"],
        live: int,
        scores: Scores,
    ) -> Float[Tensor, "live head d_value"]:
        """Attention for the first ``live`` nodes."""
        parts = []
        for group in self._live:
            parts.append(group.attend(layer, q, k, v, scores))
        if self._live[0].whole:
            return parts[0]
        z = parts[0] if len(parts) == 1 else torch.cat(parts)
        return z.index_select(0, self._answers[z.device][:live])
