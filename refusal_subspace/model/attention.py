"""Fused attention over a prefix tree, with a preallocated cache.

The model computes one flat row of distinct tokens. Only attention needs structure: it gathers that
row into lanes (see ``packing``), and lanes of like size form a shelf, which is one call to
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

from .packing import Lane, Tree, lanes

#: Narrow lanes compute fewer masked scores; wide ones read the keys that they share fewer times.
#: Only a CPU's pass over the prompts is bound by the arithmetic.
NARROW, WIDE = 64, 192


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


class Shelf:
    """Lanes of like size, padded to one shape. ``-1`` marks padding."""

    def __init__(self, members: list[Lane], tree: Tree, decodes: bool) -> None:
        self.lanes, self.decodes = members, decodes
        self.fill = np.array([len(lane.nodes) for lane in members])
        self.room = max(lane.room for lane in members)
        slots = _pad([lane.nodes for lane in members], self.room)
        self.first = np.where(slots < 0, len(tree.order), tree.first[slots])
        self.last, self.position = tree.last[slots], tree.position[slots]
        self.keys = slots[:, : self.fill.max()]
        self.cache: dict[tuple[int, str], Tensor] = {}
        self.masks: dict[object, Tensor] = {}
        self.writes: np.ndarray | None = None
        # A lane with one job is an ordinary sequence, for which the causal kernel skips half.
        self.chain = all(len(lane.jobs) == 1 and 2 * lane.inherited < lane.room for lane in members)
        queries = self.keys if self.chain else _pad([x.nodes[x.inherited :] for x in members])
        self._ask(queries, tree.first[queries], tree.position[queries])
        self.whole = self.chain and len(tree.paths) == 1
        if self.chain:
            self.ranks[:] = tree.rank[[lane.jobs[0] for lane in members]][:, None]

    def _ask(self, queries: np.ndarray, ranks: np.ndarray, positions: np.ndarray) -> None:
        self.queries, self.ranks, self.positions = queries, ranks, positions
        self.width = int(self.fill.max())
        self._made: dict[tuple[str, torch.device], Tensor] = {}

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
        self.writes, self.chain, self.whole = np.stack([lane, slot, row]), False, False
        self._ask(queries, rank[queries], position[queries])

    def tick(self, device: torch.device) -> None:
        """Move every job on to its next slot, in the tensors that a recorded pass reads."""
        self._tensor("writes", device)[1].add_(1)
        self._tensor("positions", device).add_(1)

    def _tensor(self, name: str, device: torch.device) -> Tensor:
        if (name, device) not in self._made:
            array = np.maximum(getattr(self, name), 0, order="C")
            self._made[name, device] = torch.as_tensor(array, device=device)
        return self._made[name, device]

    def _mask(self, window: int | None, groups: int, like: Tensor) -> Tensor:
        key = (window, groups, like.device, like.dtype)
        if key not in self.masks:
            first, last, position = (
                self._tensor(name, like.device)[:, None, : self.width]
                for name in ("first", "last", "position")
            )
            rank = self._tensor("ranks", like.device)[..., None]
            back = self._tensor("positions", like.device)[..., None] - position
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
        index = self._tensor(name, x.device)
        return x.index_select(0, index.view(-1)).view(*index.shape, *x.shape[1:]).transpose(1, 2)

    def _folded(self, q: Float[Tensor, "token head d"], kv: int) -> Float[Tensor, "lane kv qg d"]:
        """Query heads that share a key head become extra queries, so keys are never repeated."""
        if ("folded", q.device) not in self._made:
            rows = self._tensor("queries", q.device)[:, None] * kv
            self._made["folded", q.device] = rows + torch.arange(kv, device=q.device)[:, None]
        rows = self._made["folded", q.device]
        gathered = q.reshape(len(q) * kv, -1).index_select(0, rows.view(-1))
        return gathered.view(len(rows), kv, -1, q.shape[-1])

    def _cached(self, key: tuple[int, str], x: Tensor) -> Float[Tensor, "lane kv slot d"]:
        """Every key or value that the lanes see, given those of this pass."""
        if self.writes is not None:
            lane, slot, row = self._tensor("writes", x.device)
            self.cache[key][lane, :, slot] = x[row]
            return self.cache[key][:, :, : self.width]
        seen = self._gather(x, "keys")
        if self.decodes:
            self.cache[key] = pad(seen, (0, 0, 0, self.room - self.width))
        return seen

    def attend(
        self, layer: int, q: Tensor, k: Tensor, v: Tensor, scores: Scores
    ) -> Float[Tensor, "lane_and_query head d_head"]:
        """Attention for every query slot, padding included."""
        heads, kv = q.shape[1], k.shape[1]
        k, v = self._cached((layer, "k"), k), self._cached((layer, "v"), v)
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

    def __init__(self, tree: Tree, reply_room: int, device: torch.device) -> None:
        sizes: dict[int, list[Lane]] = {}
        width = NARROW if device.type == "cpu" and not reply_room else WIDE
        for lane in lanes(tree, reply_room, width):
            size = round(math.log(max(lane.room / (1.5 * width), 1), 1.25))
            sizes.setdefault(size, []).append(lane)
        self._shelves = [Shelf(members, tree, reply_room > 0) for members in sizes.values()]
        self._rank = tree.rank
        self._locate()

    def _locate(self) -> None:
        """Find each token's answer among the shelves' padded outputs."""
        self._live = [shelf for shelf in self._shelves if (shelf.queries >= 0).any()]
        asked = np.concatenate([shelf.queries.ravel() for shelf in self._live])
        token, where = np.unique(asked, return_index=True)
        self._answers = torch.as_tensor(where[token >= 0])

    def advance(
        self, jobs: Int[np.ndarray, " row"], position: Int[np.ndarray, " row"], steps: int
    ) -> None:
        """Prepare for ``steps`` passes of one shape, each with a new token in each of ``jobs``."""
        row_of_job = np.full(len(self._rank), -1)
        row_of_job[jobs] = np.arange(len(jobs))
        for shelf in self._shelves:
            shelf.advance(row_of_job, self._rank[jobs], position, steps)
        self._locate()

    def tick(self, device: torch.device) -> None:
        """Prepare for the next of those passes."""
        for shelf in self._live:
            shelf.tick(device)

    def forget_masks(self) -> None:
        """Masks last for one pass."""
        for shelf in self._live:
            shelf.masks.clear()

    def __call__(
        self,
        layer: int,
        q: Float[Tensor, "token head d_head"],
        k: Float[Tensor, "token kv_head d_head"],
        v: Float[Tensor, "token kv_head d_head"],
        source: Int[Tensor, " node"] | None,
        scores: Scores,
    ) -> Float[Tensor, "token head d_head"]:
        """``source`` maps each node to the live token that stands for it at this layer."""
        live = len(q)
        if source is not None:
            q, k, v = (x.index_select(0, source.to(x.device)) for x in (q, k, v))
        parts = [shelf.attend(layer, q, k, v, scores) for shelf in self._live]
        if self._live[0].whole:
            return parts[0]
        self._answers = self._answers.to(q.device)
        z = parts[0] if len(parts) == 1 else torch.cat(parts)
        return z.index_select(0, self._answers[:live])
