"""Gradients through quantised layers whose kernels have no backward pass, such as FP8's."""

from typing import Any

import torch
from torch import Tensor, nn

from .families import Point
from .network import Network
from .scope import ACTIVE, Scope


def differentiate_quantised(network: Network, scope: Scope) -> None:
    """Left alone, such a layer would pass on no gradient, and nothing would say so."""

    def hook(_: Point, layer: Any, *io: Any) -> Tensor | None:
        if ACTIVE.get() is not scope or not io[0][0].requires_grad or io[2].requires_grad:
            return None
        x, n = io[0][0], layer.in_features
        with torch.no_grad():  # A linear layer gives away its matrix, and then its bias.
            rows = layer.forward(torch.eye(n + 1, n, dtype=x.dtype, device=x.device))
        return io[2] + (x - x.detach()) @ (rows[:-1] - rows[-1])

    for module in network.modules:
        if hasattr(module, "in_features") and type(module) is not nn.Linear:
            scope.hook(Point(module, 0, module.out_features), hook)
