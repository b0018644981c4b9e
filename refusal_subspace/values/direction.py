"""Directions and subspaces that know their model, site and layer."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from . import storage
from .activations import Activations
from .errors import choose, expect
from .space import SITES, Origin, as_layers, check_same_space, pick_layers


@dataclass(frozen=True, eq=False, repr=False)
class Direction:
    """One unit vector for each layer, with the length that it had before scaling.

    Examples:
        >>> r = rs.Direction.from_raw(torch.tensor([[0.0, 0.0], [3.0, 4.0]]))
        >>> r.defined, r[1].norm
        ((1,), 5.0)

    Attributes:
        vectors: Unit vectors; zero in a layer where the direction is undefined.
        norms: The raw lengths.
        coordinates: For Isomap, each fitted prompt's coordinate.
    """

    vectors: Float[Tensor, "layer d_model"]
    norms: Float[Tensor, " layer"]
    layers: tuple[int, ...]
    site: str = "resid_pre"
    origin: Origin | None = None
    name: str = "direction"
    coordinates: Float[Tensor, "layer prompt"] | None = None

    @classmethod
    def from_raw(
        cls,
        raw: Float[Tensor | np.ndarray, "*layer d_model"],
        *,
        like: "Activations | Direction | None" = None,
        layers: int | Sequence[int] | None = None,
        site: str | None = None,
        name: str = "direction",
        coordinates: Float[Tensor, "layer prompt"] | None = None,
    ) -> "Direction":
        """Make a direction from plain vectors of any length. ``.raw`` gives them back.

        Args:
            raw: One vector, or one for each layer. A zero vector marks an undefined layer.
            like: Takes the layers, site and model from this value.
            layers: The layer of each vector.
            site: Where the vectors live; by default ``like``'s site, or ``resid_pre``.
            name: Shown in tables and plots.
            coordinates: A coordinate for each fitted prompt.
        """
        vectors = torch.as_tensor(raw).detach().cpu().double()
        if vectors.ndim == 1 and layers is None and like is None:
            raise ValueError("Say which layer this vector belongs to, with `layers=`.")
        vectors = torch.atleast_2d(vectors)
        if layers is None:
            layers = range(len(vectors)) if like is None else like.layers
        numbers = as_layers(layers)
        if vectors.ndim != 2 or len(numbers) != len(vectors):
            raise ValueError(
                f"Expected one vector for each of {len(numbers)} layers, [layer, d_model], "
                f"but got {list(vectors.shape)}."
            )
        norms = vectors.norm(dim=-1)
        for layer, norm in zip(numbers, norms, strict=True):
            if not norm.isfinite():
                raise ValueError(f"The vector for layer {layer} holds NaN or infinite values.")
        return cls(
            torch.nn.functional.normalize(vectors, dim=-1, eps=1e-300).float(),
            norms.float(),
            numbers,
            choose(site or ("resid_pre" if like is None else like.site), SITES, "site"),
            None if like is None else like.origin,
            name,
            coordinates,
        )

    @property
    def raw(self) -> Float[Tensor, "layer d_model"]:
        """The vectors at their raw lengths, as a plain tensor."""
        return self.vectors * self.norms[:, None]

    @property
    def d_model(self) -> int:
        """The width."""
        return self.vectors.shape[-1]

    @property
    def defined(self) -> tuple[int, ...]:
        """The layers that have a direction."""
        return tuple(n for n, norm in zip(self.layers, self.norms, strict=True) if norm > 0)

    @property
    def layer(self) -> int:
        """The layer of a one-layer direction."""
        if len(self.layers) != 1:
            raise ValueError(
                f"This direction has {len(self.layers)} layers. Pick one, as in "
                f"direction[{self.layers[len(self.layers) // 2]}]."
            )
        return self.layers[0]

    @property
    def vector(self) -> Float[Tensor, " d_model"]:
        """The unit vector of a one-layer direction."""
        return self[self.layer].vectors[0]

    @property
    def norm(self) -> float:
        """The raw length of a one-layer direction."""
        return float(self[self.layer].norms[0])

    def __getitem__(self, layer: int) -> "Direction":
        i = self.layers.index(choose(layer, self.layers, "layer"))
        if self.norms[i] == 0:
            raise ValueError(
                f"The direction is undefined at layer {layer}: the activations do not differ "
                f"there. Pick one of layers {list(self.defined)}."
            )
        one = slice(i, i + 1)
        return replace(
            self,
            vectors=self.vectors[one],
            norms=self.norms[one],
            layers=self.layers[one],
            coordinates=None if self.coordinates is None else self.coordinates[one],
        )

    def __neg__(self) -> "Direction":
        return self._signed(-torch.ones(len(self.layers), 1))

    def _signed(self, signs: Float[Tensor, "layer 1"]) -> "Direction":
        coordinates = None if self.coordinates is None else signs * self.coordinates
        return replace(self, vectors=signs * self.vectors, coordinates=coordinates)

    def oriented(self, reference: "Direction") -> "Direction":
        """Flipped wherever it points away from ``reference``, which may have a single layer."""
        expect(reference, Direction, "reference")
        check_same_space(self, reference)
        guide = reference.vectors
        if len(guide) > 1:
            guide = guide[
                [reference.layers.index(n) for n in pick_layers(self.layers, reference.layers)]
            ]
        return self._signed(torch.where((self.vectors * guide).sum(-1, keepdim=True) < 0, -1, 1))

    def __repr__(self) -> str:
        where = f"{len(self.layers)} layers"
        if len(self.layers) == 1:
            where = f"layer {self.layer}, norm {self.norms[0]:.3g}"
        model = f", {self.origin.model}" if self.origin else ""
        return f"Direction({self.name}, {where}, d_model={self.d_model}, {self.site}{model})"

    def moved(self, *, site: str | None = None, origin: Origin | None = None) -> "Direction":
        """The same numbers, declared to live at another site or in another model."""
        site = choose(site or self.site, SITES, "site")
        return replace(self, site=site, origin=origin or self.origin)

    def save(self, path: storage.PathLike) -> None:
        """Save to a folder, atomically."""
        tensors = {"vectors": self.vectors, "norms": self.norms}
        if self.coordinates is not None:
            tensors["coordinates"] = self.coordinates
        fields = {"layers": self.layers, "site": self.site, "name": self.name}
        storage.write(path, "Direction", fields, origin=self.origin, tensors=tensors)

    @classmethod
    def load(cls, path: storage.PathLike) -> "Direction":
        """Open a saved folder."""
        saved = storage.read(path, "Direction")
        fields = {**saved.fields, **saved.tensors, "layers": tuple(saved.fields["layers"])}
        return cls(**fields, origin=saved.origin)


@dataclass(frozen=True, eq=False, repr=False)
class Subspace:
    """The span of some vectors, held as an orthonormal basis. ``ablate`` takes one.

    Examples:
        >>> rs.Subspace(torch.tensor([[1.0, 0, 0], [1, 1, 0], [2, 1, 0]]), layer=3)
        Subspace(rank 2, layer 3, d_model=3, resid_pre)
    """

    basis: Float[Tensor, "rank d_model"]
    _: KW_ONLY
    layer: int
    site: str = "resid_pre"
    origin: Origin | None = None

    def __post_init__(self) -> None:
        choose(self.site, SITES, "site")
        vectors = torch.atleast_2d(torch.as_tensor(self.basis)).detach().cpu().double()
        if vectors.ndim != 2 or not vectors.isfinite().all() or not vectors.any():
            raise ValueError("A subspace needs finite, non-zero vectors, as [rank, d_model].")
        # A basis that is orthonormal already keeps its order, which for PCA carries meaning.
        if not torch.allclose(vectors @ vectors.T, torch.eye(len(vectors)).double(), atol=1e-6):
            _, singular, right = torch.linalg.svd(vectors, full_matrices=False)
            vectors = right[singular > 1e-6 * singular[0]]
        object.__setattr__(self, "basis", vectors.float())

    @property
    def rank(self) -> int:
        """The number of dimensions."""
        return len(self.basis)

    @property
    def d_model(self) -> int:
        """The width."""
        return self.basis.shape[-1]

    def __repr__(self) -> str:
        shape = f"rank {self.rank}, layer {self.layer}, d_model={self.d_model}"
        return f"Subspace({shape}, {self.site})"
