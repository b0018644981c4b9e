"""Float32 matrix products on a CPU, from weights stored in 16 bits.

Checkpoints hold 16-bit weights, so float32 storage only doubles the memory traffic. FBGEMM's kernel
reads float16 weights and multiplies in float32, near the processor's peak even for a few rows.

The packed matrix replaces the layer's weight, so there is no second copy to go stale. That is done
only while the network is private, and undone exactly before anybody else can reach it.
"""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn

from ..network import Network
from ..weights import Packed, checksum

_SMALLEST = 2**16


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
        # Only weights under 2**-17 lose digits. They are kept so that unpacking is exact.
        lost = [(rows - rows.half()).flatten() for rows in wide.split(256)]
        if torch.stack([part.norm() for part in lost]).norm() <= 2**-24 * wide.norm():
            self._lost = torch.cat(lost).to_sparse()
            self._matrix = torch.ops.quantized.linear_prepack_fp16(wide, None)
            self.checksum, vars(linear)["forward"] = checksum(wide), self
            if not tied:  # Code that read the weight itself would give NaN, and not a wrong number.
                linear.weight.data = torch.tensor(torch.nan).expand_as(wide)

    def __call__(self, x: Float[Tensor, "*token d_in"]) -> Float[Tensor, "*token d_out"]:
        if x.requires_grad:
            return _Product.apply(x, self)  # type: ignore[no-untyped-call]
        y = torch.ops.quantized.linear_dynamic_fp16(x.float(), self._matrix)
        return y if self._linear.bias is None else y.add_(self._linear.bias)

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


def pack_linears(network: Network) -> None:
    """Pack the unembedding, and the matrices of attention and of dense MLPs."""
    if "fbgemm" not in torch.backends.quantized.supported_engines:
        return
    layers = network.family.layers
    owners = [layer.attention for layer in layers]
    owners += [layer.mlp for layer in layers if "mlp_neurons" in layer.sites]
    inside = [child for owner in filter(None, owners) for child in owner.children()]
    uses = Counter(id(p) for module in network.modules for p in module.parameters(False))
    linears = [
        module
        for module in dict.fromkeys([network.hf.get_output_embeddings(), *inside])
        if type(module) is nn.Linear and module.weight.numel() >= _SMALLEST
    ]
    # Packing one matrix takes one thread. More than a few at once would take much memory.
    with ThreadPoolExecutor(min(4, torch.get_num_threads())) as pool:
        list(pool.map(lambda m: PackedLinear(m, uses[id(m.weight)] > 1), linears))
