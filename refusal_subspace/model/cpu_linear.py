"""Float32 matrix products on a CPU, from weights stored in 16 bits.

Checkpoints hold 16-bit weights, so float32 storage only doubles the memory traffic. FBGEMM's kernel
reads float16 weights and multiplies in float32, near the processor's peak even for a few rows. A
matrix takes this path only if float16 holds it to within float32's own rounding error.
"""

import ctypes
import mmap
import sys
from typing import Any

import psutil
import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

_MADV_PAGEOUT = 21
_SMALLEST = 2**16


class _Widen(nn.Module):
    def forward(self, weight: Tensor) -> Tensor:
        return weight.float()


def widen(model: nn.Module, *, keep: nn.Module) -> None:
    """Make a 16-bit model compute in float32, while its linear weights stay 16-bit in memory."""
    for module in list(model.modules()):
        if type(module) is nn.Linear and module is not keep:
            parametrize.register_parametrization(module, "weight", _Widen(), unsafe=True)
    for module in model.modules():
        if not isinstance(module, parametrize.ParametrizationList):
            for tensor in (*module.parameters(recurse=False), *module.buffers(recurse=False)):
                if tensor.is_floating_point():
                    tensor.data = tensor.data.float()


def stored_weight(linear: Any) -> Tensor:
    """The weight as it lies in memory."""
    widened = parametrize.is_parametrized(linear, "weight")
    if widened and isinstance(linear.parametrizations.weight[0], _Widen):
        return linear.parametrizations.weight.original
    return linear.weight


def release(weight: Tensor) -> None:
    """Tell Linux that a memory-mapped 16-bit weight need not stay resident. Nothing is lost."""
    if sys.platform == "linux" and weight.is_cpu and weight.element_size() == 2:
        start = weight.data_ptr() // mmap.PAGESIZE * mmap.PAGESIZE
        size = ctypes.c_size_t(weight.data_ptr() + weight.nbytes - start)
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), size, _MADV_PAGEOUT)


def suits(module: Any) -> bool:
    """Whether ``FastLinear`` may stand in for ``module``."""
    return (
        isinstance(module, nn.Linear)
        and parametrize.type_before_parametrizations(module) is nn.Linear
        and "forward" not in vars(module)
        and module.in_features * module.out_features >= _SMALLEST
        and "fbgemm" in torch.backends.quantized.supported_engines
        and hasattr(torch.ops.quantized, "linear_dynamic_fp16")
    )


class _Product(torch.autograd.Function):
    """Saves no float32 copy of the weight for the backward pass."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, layer: "FastLinear") -> Tensor:
        ctx.weight = stored_weight(layer.linear)
        return layer.product(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        result = gradient @ ctx.weight.float()
        release(ctx.weight)
        return result, None


class FastLinear(nn.Module):
    """Stands in for an ``nn.Linear``, and calls it where the fast kernel does not apply."""

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self.linear = linear
        self._packed: Any = None
        self._stamp: tuple[Any, ...] = ()

    @property
    def weight(self) -> Tensor:
        """Some models read their layers' dtype from this."""
        return self.linear.weight

    @torch.no_grad()
    def refresh(self) -> None:
        """Pack the weight, unless it is unchanged since it was last packed."""
        weight = stored_weight(self.linear)
        widened = parametrize.is_parametrized(self.linear)
        usable = weight.is_cpu and (widened or weight.dtype == torch.float32)
        stamp: tuple[Any, ...] = (weight.data_ptr(), weight.is_inference() or weight._version)
        if usable and not widened:  # Writes through `.data` leave the version as it was.
            stamp += (weight[0].sum().item(), weight[:, 0].sum().item())
        if stamp == self._stamp:
            return
        self._packed, self._stamp = None, ()
        if usable and psutil.virtual_memory().available > 2**30 + 8 * weight.nbytes:
            self._pack(weight)
        self._stamp = stamp

    def _pack(self, weight: Tensor) -> None:
        wide = weight.float()
        if (wide - wide.half()).norm() <= 2**-24 * wide.norm():
            self._packed = torch.ops.quantized.linear_prepack_fp16(wide, None)
            release(weight)

    def product(self, x: Tensor) -> Tensor:
        """``x @ weight.T``."""
        return torch.ops.quantized.linear_dynamic_fp16(x, self._packed)

    def forward(self, x: Tensor) -> Tensor:
        if self._packed is None or x.dtype != torch.float32:
            return self.linear(x)
        y = _Product.apply(x, self) if x.requires_grad else self.product(x)  # type: ignore[no-untyped-call]
        return y if self.linear.bias is None else y + self.linear.bias
