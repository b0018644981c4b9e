"""A score for every head, for each pair of prompts."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float
from torch import Tensor

from ..geometry.resample import mean_interval
from ..values.activations import content_units
from ..values.errors import choose


def by_task(rows: pd.DataFrame) -> Iterator[tuple[str, Bool[np.ndarray, " row"]]]:
    """``"all"``, then each task, with its rows."""
    yield "all", np.ones(len(rows), dtype=bool)
    for task in rows["task"].dropna().unique() if "task" in rows else ():
        yield task, (rows["task"] == task).to_numpy()


def summarise(values: np.ndarray, units: np.ndarray) -> dict[str, float]:
    """A mean, its interval over contents, and the count."""
    score, low, high = mean_interval(values, units)
    return {"score": score, "low": low, "high": high, "n": len(values)}


@dataclass(frozen=True, eq=False, repr=False)
class HeadEffects:
    """The result of ``patch_heads`` and its relatives.

    Attributes:
        effect: Edited minus baseline, so that a head which carries refusal is negative. NaN marks
            a head that was not tried.
        rows: The refused prompts, one for each pair.
        method: ``patching``, ``attribution``, ``contribution`` or ``ablation``.
    """

    effect: Float[Tensor, "pair layer head"]
    rows: pd.DataFrame
    method: str

    def table(self) -> pd.DataFrame:
        """Each head's mean effect and interval, over all pairs and within each task."""
        effect, units = self.effect.numpy(), content_units(self.rows)
        return pd.DataFrame(
            {"method": self.method, "task": task, "layer": layer, "head": head}
            | summarise(effect[among, layer, head], units[among])
            for task, among in by_task(self.rows)
            for layer, head in np.argwhere(~np.isnan(effect[0])).tolist()
        )

    def top(self, n: int = 5, *, task: str = "all") -> list[tuple[int, int]]:
        """The (layer, head) pairs that lower refusal most."""
        scopes = dict(by_task(self.rows))
        mean = self.effect.numpy()[scopes[choose(task, scopes, "task")]].mean(0)
        order = np.argsort(mean, axis=None)[: min(n, int(np.isfinite(mean).sum()))]
        return [divmod(int(flat), mean.shape[1]) for flat in order]

    def __repr__(self) -> str:
        pairs, layers, heads = self.effect.shape
        top = ", ".join(f"L{layer}.H{head}" for layer, head in self.top(3))
        return f"HeadEffects({self.method}, {pairs} pairs, {layers} x {heads} heads, top: {top})"
