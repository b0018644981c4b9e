"""The quicker modules. `test_contract` checks whole models against plain `transformers`."""

import pytest
import tiny
import torch

from refusal_subspace.model.fused import forward_of


def replaced(module):
    return forward_of(module) != module.forward


@pytest.mark.parametrize(
    ("family", "expected"),
    [("llama", True), ("qwen3", True), ("mistral", True), ("gemma2", False), ("olmo2", False)],
)
def test_only_copies_of_llamas_norm_are_replaced(family, expected):
    norm, x = tiny.reference(family).model.norm, torch.randn(5, 32)
    assert replaced(norm) == expected
    torch.testing.assert_close(forward_of(norm)(x), norm(x))


@pytest.mark.parametrize(("activation", "expected"), [("silu", True), ("gelu", False)])
def test_the_mlp_keeps_its_activation_and_its_gradient(activation, expected):
    mlp = tiny.reference(hidden_act=activation).model.layers[0].mlp
    x = torch.randn(5, 32, requires_grad=True)
    ours, theirs = forward_of(mlp)(x), mlp(x)
    assert replaced(mlp) == expected
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(*(torch.autograd.grad(y.square().sum(), x) for y in (ours, theirs)))


def test_a_partial_rotation_is_left_alone():
    assert replaced(tiny.reference("llama").model.layers[0].self_attn)
    assert not replaced(tiny.reference("phi3").model.layers[0].self_attn)
