"""The fast path: the prefix tree, its attention, GPU replay and the CPU kernel.

The library is whole without this package, only slower.
"""

from .cpu_linear import pack_linears
from .layout import TreeLayout

__all__ = ["TreeLayout", "pack_linears"]
