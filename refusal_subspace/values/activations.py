"""Activations with their prompt table, row for row."""

import copy
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
from einops import rearrange
from jaxtyping import Float, Int
from torch import Tensor

from . import storage
from .errors import choose, expect, require
from .space import SITES, Origin, as_layers, check_same_space


class Activations:
    """Activations ``[prompt, layer, d_model]`` and one table row for each prompt.

    Examples:
        >>> rows = pd.DataFrame({"task": ["translate", "sentiment", "translate"]})
        >>> rs.Activations(torch.ones(3, 2, 8), rows).where(task="translate")
        Activations(2 prompts, 2 layers, d_model=8, resid_pre, task=translate)

    Args:
        values: A tensor or array, which may be memory-mapped. Selections copy nothing.
        rows: The prompts' table. Its index is ignored.
        site: Where in each block the values were read.
        layers: The true layer numbers, if they are not 0, 1, 2, ...
        origin: The model that they came from, if known.
    """

    def __init__(
        self,
        values: Float[Tensor | np.ndarray, "prompt layer d_model"],
        rows: pd.DataFrame | None = None,
        *,
        site: str = "resid_pre",
        layers: Sequence[int] | None = None,
        origin: Origin | None = None,
    ) -> None:
        if isinstance(values, pd.DataFrame):
            raise TypeError("Activations takes the values first and the table second.")
        self._values = torch.as_tensor(values).detach()
        if self._values.ndim != 3:
            raise ValueError(
                f"values must be [prompt, layer, d_model], not {list(self._values.shape)}. "
                "For a single layer, pass values[:, None]."
            )
        n, depth, _ = self._values.shape
        table = rows if isinstance(rows, pd.DataFrame) else pd.DataFrame(rows, index=range(n))
        self._rows = table.reset_index(drop=True)
        self._layers = as_layers(range(depth) if layers is None else layers)
        if (len(self._rows), len(self._layers)) != (n, depth):
            raise ValueError(
                f"values has {n} prompts and {depth} layers, but there are {len(self._rows)} rows "
                f"and {len(self._layers)} layer numbers."
            )
        self._site, self._origin = choose(site, SITES, "site"), origin
        self._index: Tensor | None = None
        self._filters: tuple[str, ...] = ()

    @property
    def values(self) -> Float[Tensor, "prompt layer d_model"]:
        """Every layer at once. For data larger than memory, use ``layer``."""
        return self._values if self._index is None else self._values[self._index]

    @property
    def rows(self) -> pd.DataFrame:
        """The table, indexed 0, 1, 2, ..."""
        return self._rows

    @property
    def layers(self) -> tuple[int, ...]:
        """The true layer numbers."""
        return self._layers

    @property
    def site(self) -> str:
        """Where in each block the values were read."""
        return self._site

    @property
    def origin(self) -> Origin | None:
        """The model that the values came from."""
        return self._origin

    @property
    def d_model(self) -> int:
        """The width."""
        return self._values.shape[-1]

    @property
    def label(self) -> str:
        """The filters applied so far, as text."""
        return ", ".join(self._filters)

    def __len__(self) -> int:
        return len(self._rows)

    def __repr__(self) -> str:
        shape = f"{len(self)} prompts, {len(self.layers)} layers, d_model={self.d_model}"
        return f"Activations({', '.join((shape, self.site, *self._filters))})"

    def layer(self, layer: int) -> Float[Tensor, "prompt d_model"]:
        """Read one layer, in float32 on the CPU."""
        values = self._values[:, self.layers.index(choose(layer, self.layers, "layer"))]
        values = (values if self._index is None else values[self._index]).float().cpu()
        if not values.sum().isfinite():
            raise ValueError(f"Layer {layer} holds NaN or infinite {self._values.dtype} values.")
        return values

    def column(self, name: str) -> pd.Series:
        """One column of ``rows``."""
        return self._rows[choose(name, self._rows.columns, "column")]

    def units(self) -> Int[np.ndarray, " prompt"]:
        """A number for each row's content: the unit that intervals resample."""
        return content_units(self._rows)

    def require(self, n: int, what: str) -> None:
        """Raise ``TooFewPrompts`` unless there are ``n`` prompts."""
        require(len(self), n, f"prompts with {self.label}" if self.label else "prompts", what)

    def take(self, positions: Any) -> "Activations":
        """The rows at some positions, or under a boolean mask."""
        picked = np.arange(len(self))[
            positions if isinstance(positions, slice) or np.size(positions) else slice(0)
        ].reshape(-1)
        taken = copy.copy(self)
        index = torch.tensor(picked.copy())
        taken._index = index if self._index is None else self._index[index]
        taken._rows = self._rows.iloc[picked].reset_index(drop=True)
        return taken

    def where(self, **columns: Any) -> "Activations":
        """The rows in which each named column has the given value, or one of the given values."""
        keep = np.ones(len(self), dtype=bool)
        for name, value in columns.items():
            wanted = list(value) if pd.api.types.is_list_like(value) else [value]
            keep &= self.column(name).isin(wanted).to_numpy()
        taken = self.take(keep)
        taken._filters += tuple(f"{name}={value}" for name, value in columns.items())
        return taken

    @classmethod
    def concat(cls, parts: Iterable["Activations"]) -> "Activations":
        """Join activations of one model, site and set of layers, row after row.

        Examples:
            >>> len(rs.Activations.concat([acts.where(task="direct"), acts.where(task="rag_qa")]))
            96
        """
        expect(parts, Iterable, "parts")
        listed = list(parts)
        require(len(listed), 1, "set of activations", "concat")
        for part in listed:
            expect(part, Activations, "Each part")
        first = next((part for part in listed if part.origin), listed[0])
        for part in listed:
            check_same_space(first, part)
            if set(part.layers) != set(first.layers):
                raise ValueError(
                    f"These have different layers, {list(first.layers)} and {list(part.layers)}. "
                    "Capture the same layers in each."
                )
        values = [part.values[:, [*map(part.layers.index, first.layers)]].cpu() for part in listed]
        rows = pd.concat([part.rows for part in listed], ignore_index=True)
        return cls(
            torch.cat(values), rows, site=first.site, layers=first.layers, origin=first.origin
        )

    def save(self, path: storage.PathLike) -> None:
        """Save to a folder, atomically."""
        storage.write(
            path,
            "Activations",
            {"site": self.site, "layers": self.layers},
            origin=self.origin,
            tensors={"values": rearrange(self.values, "prompt layer d -> layer prompt d")},
            tables={"rows": self.rows},
        )

    @classmethod
    def load(cls, path: storage.PathLike) -> "Activations":
        """Open a saved folder. The values stay on disk until they are read."""
        saved = storage.read(path, "Activations")
        if "done" in saved.fields:
            raise ValueError(f"The capture in {path} is unfinished. Repeat the call to resume it.")
        return cls(
            rearrange(saved.tensors["values"], "layer prompt d -> prompt layer d"),
            saved.tables["rows"],
            site=saved.fields["site"],
            layers=saved.fields["layers"],
            origin=saved.origin,
        )


def content_units(rows: pd.DataFrame) -> Int[np.ndarray, " prompt"]:
    """Number the distinct contents. A row with no content is a unit of its own."""
    if "content" not in rows:
        return np.arange(len(rows))
    codes = pd.factorize(rows["content"])[0]
    return pd.factorize(np.where(codes < 0, -1 - np.arange(len(rows)), codes))[0]
