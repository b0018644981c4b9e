"""Products of differences in means, with and without their sampling noise.

For weights u and v over groups of prompts that each sum to zero, the product of the two contrasts
is `-u' M v / 2`, where M holds the mean squared distance between each two groups. Over all pairs
of prompts this is the *plain* product, which noise inflates. Over pairs with different contents it
is the *crossed* product, which is unbiased: it averages over every way of estimating the two
factors from disjoint contents.
"""

from typing import NamedTuple

import numpy as np
from einops import einsum, rearrange
from jaxtyping import Float, Int

from .gram import centred, check_size, gram, squared_distances


class Product(NamedTuple):
    """One product in each resample."""

    plain: Float[np.ndarray, " resample"]
    crossed: Float[np.ndarray, " resample"]

    @property
    def doubled(self) -> Float[np.ndarray, " resample"]:
        """The plain product with the noise of twice the contents, to make a half stand for all."""
        return (self.plain + self.crossed) / 2


class Separations(NamedTuple):
    """Mean squared distances between cells."""

    plain: Float[np.ndarray, "resample cell cell"]
    crossed: Float[np.ndarray, "resample cell cell"]

    def product(self, u: Float[np.ndarray, "*resample cell"], v: np.ndarray) -> Product:
        u, v = (np.broadcast_to(w, self.plain.shape[:2]) for w in (u, v))
        return Product(*(-einsum(u, m, v, "r a, r a b, r b -> r") / 2 for m in self))


class Cells:
    """Prompts sorted into cells, one for each level and side, under many labellings.

    Args:
        sides: Each row's side in each resample, or -1 where it is left out.
        units: Each row's content.
        level: Each row's level, numbered from 0, which is the same in every resample.
    """

    def __init__(
        self,
        sides: Int[np.ndarray, "resample row"],
        units: Int[np.ndarray, " row"],
        level: Int[np.ndarray, " row"],
    ) -> None:
        check_size(len(units), "An interval for a distance or cosine")
        on_side = sides[:, None] == np.arange(sides.max() + 1)[:, None]
        self.levels = [np.flatnonzero(level == index) for index in range(level.max() + 1)]
        self.members = [on_side[..., rows].astype(np.float32, order="C") for rows in self.levels]
        self.everyone = np.concatenate(
            [on_side & (level == index) for index in range(len(self.levels))], axis=1
        ).astype(np.float32)
        self.counts = self.everyone.sum(-1, dtype=float)
        self.different = (units[:, None] != units).astype(np.float32)
        self.pairs = self.counts[:, :, None] * self.counts[:, None]
        self.crossed_pairs = self._sums(self.different)

    def separations(self, x: Float[np.ndarray, "row d_model"]) -> Separations:
        squared = squared_distances(gram(centred(x)))
        # A constant cancels from every contrast, and removing it keeps float32 sums precise.
        squared -= (shift := squared.mean())
        plain = self._sums(squared) / self.pairs.clip(1) + shift
        sums = self._sums(squared * self.different) + shift * self.crossed_pairs
        # A cell with one content has no crossed pair, so it borrows the other cells' spread.
        with np.errstate(invalid="ignore"):
            spread = np.einsum("raa->r", sums) / np.einsum("raa->r", self.crossed_pairs)
        crossed = np.where(
            (self.crossed_pairs > 0) | (self.pairs == 0),
            sums / self.crossed_pairs.clip(1),
            plain + spread[:, None, None],
        )
        return Separations(plain, crossed)

    def _sums(
        self, matrix: Float[np.ndarray, "row row"]
    ) -> Float[np.ndarray, "resample cell cell"]:
        to_rows = [
            rearrange(
                rearrange(member, "r side row -> (r side) row") @ matrix[rows],
                "(r side) row -> r side row",
                r=len(member),
            )
            for member, rows in zip(self.members, self.levels, strict=True)
        ]
        return (np.concatenate(to_rows, axis=1) @ self.everyone.swapaxes(1, 2)).astype(float)
