"""Float32 matrix products on a CPU, from weights stored in 16 bits.

Checkpoints hold 16-bit weights, so float32 storage only doubles the memory traffic. FBGEMM's kernel
reads float16 weights and multiplies in float32, near the processor's peak even for a few rows.

While a network is private, the packed matrix replaces the layer's weight, and that is undone
exactly before anybody else can reach it. Any other network is lent packed copies. Such a copy is
found by a checksum of the whole weight, taken afresh for each batch, so none can be stale.
"""

from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import psutil
import torch
from jaxtyping import Float
from torch import Tensor, nn

from ..bridges import unwrap
from ..network import Network
from ..scope import ACTIVE, Scope
from ..weights import Packed, checksum

_SMALLEST = 2**16


def _pack(wide: Float[Tensor, "d_out d_in"]) -> tuple[Any, Tensor] | None:
    """The packed matrix and what it lost, if that is within float32's own rounding."""
    if (wide[0] - wide[0].half()).norm() > 2**-16 * wide[0].norm():  # Trained in float32.
        return None
    lost = [(rows - rows.half()).flatten() for rows in wide.split(256)]
    if not torch.stack([part.norm() for part in lost]).norm() <= 2**-24 * wide.norm():
        return None
    # Only weights under 2**-17 lose digits, so what is lost is sparse.
    return torch.ops.quantized.linear_prepack_fp16(wide, None), torch.cat(lost).to_sparse()


def _product(linear: nn.Linear, matrix: Any, x: Tensor) -> Tensor:
    y = torch.ops.quantized.linear_dynamic_fp16(x.float(), matrix)
    return y if linear.bias is None else y.add_(linear.bias)


class _Product(torch.autograd.Function):
    """Saves no float32 copy of the weight for the backward pass."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, layer: "PackedLinear") -> Tensor:
        ctx.layer = layer
        return layer(x.detach())

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient @ ctx.layer.weight(), None


class PackedLinear(Packed):
    """Takes over a linear layer, if float16 holds its weight to within float32's own rounding."""

    @torch.no_grad()
    def __init__(self, linear: nn.Linear, tied: bool) -> None:
        wide, self._linear, self._tied = linear.weight.float().contiguous(), linear, tied
        if packed := _pack(wide):
            self._matrix, self._lost = packed
            self.checksum, vars(linear)["forward"] = checksum(wide), self
            if not tied:  # Code that read the weight itself would give NaN, and not a wrong number.
                linear.weight.data = torch.tensor(torch.nan).expand_as(wide)

    def __call__(self, x: Float[Tensor, "*token d_in"]) -> Float[Tensor, "*token d_out"]:
        if x.requires_grad:
            return _Product.apply(x, self)  # type: ignore[no-untyped-call]
        return _product(self._linear, self._matrix, x)

    def weight(self) -> Float[Tensor, "d_out d_in"]:
        """The matrix as it was given."""
        if self._tied:
            return self._linear.weight
        wide = torch.ops.quantized.linear_unpack_fp16(self._matrix)[0].float().contiguous()
        wide.view(-1).add_(self._lost)
        return wide

    @torch.inference_mode(False)
    def unpack(self) -> None:
        self._linear.weight.data = self.weight()
        del vars(self._linear)["forward"]


def _linears(network: Network) -> list[nn.Linear]:
    """The unembedding, and the large matrices of attention and of dense MLPs."""
    if "fbgemm" not in torch.backends.quantized.supported_engines:
        return []
    layers = network.family.layers
    owners = [layer.attention for layer in layers]
    owners += [layer.mlp for layer in layers if "mlp_neurons" in layer.sites]
    inside = [child for owner in filter(None, owners) for child in unwrap(owner).children()]
    return [
        module
        for module in dict.fromkeys(map(unwrap, [network.hf.get_output_embeddings(), *inside]))
        if type(module) is nn.Linear and "forward" not in vars(module)
        if module.weight.is_cpu and module.weight.numel() >= _SMALLEST
    ]


def _each(function: Callable[[nn.Linear], Any], linears: list[nn.Linear]) -> list[Any]:
    # Packing one matrix takes one thread. More than a few at once would take much memory.
    with ThreadPoolExecutor(min(4, torch.get_num_threads())) as pool:
        return list(pool.map(function, linears))


def pack_linears(network: Network) -> None:
    """Replace a private network's weights."""
    uses = Counter(id(p) for module in network.modules for p in module.parameters(False))
    _each(lambda linear: PackedLinear(linear, uses[id(linear.weight)] > 1), _linears(network))


def lend_copies(network: Network, scope: Scope) -> None:
    """Run a scope on packed copies of the weights as they are now, while there is the memory."""

    def copy_of(linear: nn.Linear) -> tuple[object, Any]:
        weight = linear.weight.detach()
        key = (checksum(weight), weight.shape)
        if key in network.packed_copies:
            return key, network.packed_copies[key]
        spare = psutil.virtual_memory().available > 2**31 + 8 * weight.nbytes
        return key, spare and _pack(weight.contiguous())

    def forward(linear: nn.Linear, matrix: Any, x: Tensor) -> Tensor:
        ours = ACTIVE.get() is scope
        return _product(linear, matrix, x) if ours else nn.Linear.forward(linear, x)

    if network.private or torch.is_grad_enabled() or torch.is_autocast_enabled("cpu"):
        return
    linears = [linear for linear in _linears(network) if linear.weight.dtype == torch.float32]
    copies = _each(copy_of, linears) if linears else []
    network.packed_copies = dict(copies)
    for linear, (_, packed) in zip(linears, copies, strict=True):
        if packed:
            scope.set(vars(linear), "forward", partial(forward, linear, packed[0]))
