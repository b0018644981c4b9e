"""What a step can do to a token's activations.

Each takes its device and dtype from the activation that it meets, and projects in float32.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import torch
from jaxtyping import Float
from torch import Tensor

from .devices import OnDevice
from .edits import Change, Context


@dataclass(frozen=True, eq=False)
class Add(Change):
    """``x + vector``."""

    vector: Float[Tensor, " d"]
    replayable = True

    @cached_property
    def _vector(self) -> OnDevice:
        return OnDevice(self.vector)

    def __call__(self, x: Float[Tensor, "token d"], context: Context) -> Float[Tensor, "token d"]:
        return x.add_(self._vector[x.device])


@dataclass(frozen=True, eq=False)
class ProjectOut(Change):
    """Take away ``share`` of the part of ``x`` that lies in an orthonormal basis."""

    basis: Float[Tensor, "rank d"]
    share: float = 1.0
    replayable = True

    @cached_property
    def _basis(self) -> OnDevice:
        return OnDevice(self.basis)

    def __call__(self, x: Float[Tensor, "token d"], context: Context) -> Float[Tensor, "token d"]:
        wide = x.to(torch.promote_types(x.dtype, torch.float32))
        b = self._basis[x.device].to(wide.dtype)
        if len(b) == 1:  # Computes in the wider type, with no wide copy of the result.
            return x.addcmul_((wide @ b[0])[:, None], b, value=-self.share)
        # Autocast narrows the product.
        return wide.addmm_((wide @ b.T).to(wide), b, alpha=-self.share)


@dataclass(frozen=True, eq=False)
class Call(Change):
    """A user's own function."""

    function: Callable[[Tensor], Tensor]

    def __call__(self, x: Float[Tensor, "token d"], context: Context) -> Float[Tensor, "token d"]:
        after = self.function(x.clone())
        if not isinstance(after, Tensor) or after.shape != x.shape:
            got = list(after.shape) if isinstance(after, Tensor) else type(after).__name__
            raise ValueError(f"An edit must return a tensor {list(x.shape)}, not {got}.")
        return after
