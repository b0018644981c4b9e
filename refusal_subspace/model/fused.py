"""Quicker forms of the norm, rotation and gating that most models copy from Llama.

``transformers`` writes them as chains of whole-tensor operations, which move several times the
bytes needed. A module of the shadow gets the quicker form only if its code is Llama's, to the
instruction.
"""

from collections.abc import Callable
from functools import partial
from types import FunctionType, MethodType
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn


def _code(function: Any) -> tuple[Any, ...] | None:
    code = getattr(function, "__code__", None)
    if code is None:
        return None
    constants = [c for c in code.co_consts if not isinstance(c, str)]
    return code.co_code, code.co_names, constants, function.__defaults__


def _same(function: Any, original: Any) -> bool:
    return _code(function) is not None and _code(function) == _code(original)


def _rms_norm(norm: Any, x: Float[Tensor, "*token d"]) -> Float[Tensor, "*token d"]:
    if norm.weight.dtype != x.dtype or not (x.is_cuda or x.dtype == torch.float32):
        return type(norm).forward(norm, x)
    if x.is_cuda:
        return nn.functional.rms_norm(x, x.shape[-1:], norm.weight, norm.variance_epsilon)
    square = torch.linalg.vector_norm(x, dim=-1, keepdim=True).square()
    return (x * (square / x.shape[-1] + norm.variance_epsilon).rsqrt()).mul_(norm.weight)


def _gated_mlp(mlp: Any, x: Float[Tensor, "*token d"]) -> Float[Tensor, "*token d"]:
    return mlp.down_proj(nn.functional.silu(mlp.gate_proj(x), inplace=True).mul_(mlp.up_proj(x)))


def _rotate(
    q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, unsqueeze_dim: int = 1
) -> tuple[Tensor, Tensor]:
    cos, sin, half = cos.unsqueeze(unsqueeze_dim), sin.unsqueeze(unsqueeze_dim), q.shape[-1] // 2

    def turned(x: Tensor) -> Tensor:
        y = x * cos
        y[..., :half].addcmul_(x[..., half:], sin[..., :half], value=-1)
        y[..., half:].addcmul_(x[..., :half], sin[..., half:])
        return y

    return turned(q), turned(k)


def forward_of(module: Any) -> Callable[..., Any]:
    """The quickest function that computes ``module.forward``."""
    from transformers.activations import ACT2FN
    from transformers.models.llama import modeling_llama as llama

    forward = type(module).forward
    if _same(forward, llama.LlamaRMSNorm.forward):
        return partial(_rms_norm, module)
    if _same(forward, llama.LlamaMLP.forward) and type(module.act_fn) is type(ACT2FN["silu"]):
        return partial(_gated_mlp, module)
    scope, rotary = getattr(forward, "__globals__", {}), ("apply_rotary_pos_emb", "rotate_half")
    if all(_same(scope.get(name), getattr(llama, name)) for name in rotary) and (
        rotary[0] in forward.__code__.co_names
    ):
        scope = scope | {rotary[0]: _rotate}
        ours = FunctionType(
            forward.__code__, scope, None, forward.__defaults__, forward.__closure__
        )
        ours.__kwdefaults__ = forward.__kwdefaults__
        return MethodType(ours, module)
    return module.forward
