"""Float32 matrix products on a CPU, from weights stored in 16 bits.

Checkpoints hold 16-bit weights, so float32 storage only doubles the memory traffic. FBGEMM's kernel
reads float16 weights and multiplies in float32, near the processor's peak even for a few rows. A
matrix takes this path only if float16 holds it to within float32's own rounding error.
"""

import ctypes
import mmap
import sys
from functools import cache
from typing import Any

import psutil
import torch
from torch import Tensor, nn

_MADV_PAGEOUT = 21
_SMALLEST = 2**16
#: The kernel copies its input, which many rows and few outputs do not repay.
_MANY_ROWS, _NARROW = 768, 1024


class _Watched(nn.Parameter):
    """Counts uses of ``.data``, through which a weight can change without a new version."""

    uses = 0

    @property
    def data(self) -> Tensor:
        self.uses += 1
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        Tensor.data.__set__(self, value)  # type: ignore[attr-defined]


class _WideningLinear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.linear(x, self.weight.to(x.dtype), self.bias)


def widen(bridge: Any) -> None:
    """Make a 16-bit model compute in float32, while most linear weights stay 16-bit in memory."""
    # The unembedding may be the embedding, and a bridge rounds `z` to the dtype of W_O.
    outputs = [getattr(getattr(block, "attn", None), "o", None) for block in bridge.blocks]
    whole = {id(part.original_component) for part in (bridge.unembed, *outputs) if part is not None}
    for module in bridge.modules():
        if type(module) is nn.Linear and id(module) not in whole:
            module.__class__, module.weight.__class__ = _WideningLinear, _Watched
        for tensor in (*module._parameters.values(), *module._buffers.values()):
            if tensor is not None and tensor.is_floating_point() and type(tensor) is not _Watched:
                tensor.data = tensor.data.float()
    bridge.cfg.dtype = torch.float32


@cache
def _libc() -> Any:
    return ctypes.CDLL(None)


def release(weight: Tensor) -> None:
    """Tell Linux that a memory-mapped 16-bit weight need not stay resident. Nothing is lost."""
    if sys.platform == "linux" and weight.is_cpu and weight.element_size() == 2:
        start = weight.data_ptr() // mmap.PAGESIZE * mmap.PAGESIZE
        size = ctypes.c_size_t(weight.data_ptr() + weight.nbytes - start)
        _libc().madvise(ctypes.c_void_p(start), size, _MADV_PAGEOUT)
        # Packing leaves the heap full of holes, a tenth of the model's size in all.
        getattr(_libc(), "malloc_trim", int)(0)


def suits(module: Any) -> bool:
    """Whether ``FastLinear`` may stand in for ``module``."""
    return (
        type(module) in (nn.Linear, _WideningLinear)
        and module.weight.is_cpu
        and "forward" not in vars(module)
        and module.in_features * module.out_features >= _SMALLEST
        and "fbgemm" in torch.backends.quantized.supported_engines
        and hasattr(torch.ops.quantized, "linear_dynamic_fp16")
    )


class _Product(torch.autograd.Function):
    """Saves no float32 copy of the weight for the backward pass."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, layer: "FastLinear") -> Tensor:
        ctx.weight = layer.linear.weight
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
        self._narrow = type(linear) is nn.Linear and linear.out_features < _NARROW
        self._packed: Any = None
        self._stamp: tuple[Any, ...] = ()

    @property
    def weight(self) -> Tensor:
        """Some models read their layers' dtype from this."""
        return self.linear.weight

    @property
    def _usable(self) -> bool:
        widened = isinstance(self.linear, _WideningLinear)
        return self.weight.is_cpu and (widened or self.weight.dtype == torch.float32)

    @torch.no_grad()
    def _version_now(self) -> tuple[Any, ...]:
        weight = self.weight
        stamp: tuple[Any, ...] = (weight.data_ptr(), weight.is_inference() or weight._version)
        if type(weight) is _Watched:  # Reading it would bring it back into memory.
            stamp += (weight.uses,)
        elif self._usable:  # Writes through `.data` leave the version as it was.
            stamp += (weight[0].sum().item(), weight[:, 0].sum().item())
        return stamp

    @property
    def stale(self) -> bool:
        """Whether the weight has changed since it was last packed."""
        return self._version_now() != self._stamp

    @torch.no_grad()
    def pack(self) -> None:
        """Pack the weight, if float16 holds it and there is memory to spare."""
        weight, self._packed, self._stamp = self.weight, None, ()
        if self._usable and psutil.virtual_memory().available > 2**30 + 8 * weight.nbytes:
            wide = weight.float()
            lost = torch.stack([(rows - rows.half()).norm() for rows in wide.split(64)])
            if lost.norm() <= 2**-24 * wide.norm():
                self._packed = torch.ops.quantized.linear_prepack_fp16(wide, None)
                del wide
                release(weight)
        self._stamp = self._version_now()

    def product(self, x: Tensor) -> Tensor:
        """``x @ weight.T``."""
        return torch.ops.quantized.linear_dynamic_fp16(x, self._packed)

    def forward(self, x: Tensor) -> Tensor:
        if self._packed is None or x.dtype != torch.float32:
            return self.linear(x)
        if self._narrow and x.numel() >= _MANY_ROWS * x.shape[-1]:
            return self.linear(x)
        y = _Product.apply(x, self) if x.requires_grad else self.product(x)  # type: ignore[no-untyped-call]
        return y if self.linear.bias is None else y + self.linear.bias
