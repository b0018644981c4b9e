"""What each attention head adds to the residual stream."""

from contextvars import copy_context

import torch
from einops import einsum
from jaxtyping import Float
from torch import Tensor

from .bridges import unwrap
from .network import Network
from .scope import Scope
from .validation import check_site


def head_outputs(
    network: Network, layer: int, z: Float[Tensor, "row head d_head"]
) -> Float[Tensor, "row head d_model"]:
    """Each head's share of ``attn_out``, holding any post-norm's scale fixed.

    The heads go through the model's own modules, so adapters, quantisation and offloading count.
    """
    with network.lock, torch.no_grad():
        check_site(network.refresh(), "attn_out", (layer,))
        if network.hf is None:
            weight = network.lens.blocks[layer].attn.W_O
            written = einsum(z.to(weight), weight, "row head d, head d model -> row head model")
            norm = getattr(network.lens.blocks[layer], "ln1_post", None)
            return _normalised(written, written.sum(1, keepdim=True), norm).cpu()
        return copy_context().run(_through_modules, network, layer, z).cpu()


def _through_modules(network: Network, number: int, z: Tensor) -> Tensor:
    layer, heads = network.family.layers[number], z.shape[1]
    z = z.to(network.device, network.embedding.dtype)
    # Each head alone, then none for the bias, then all for the norm.
    masks = torch.cat([torch.eye(heads + 1, heads), torch.ones(1, heads)]).to(z)
    with Scope(network, bridged=False):
        out = unwrap(layer.sites["z"].module)((z[:, None] * masks[..., None]).flatten(2))
        norm = layer.attention_norm and unwrap(layer.attention_norm)
        written = _normalised(out[:, :heads].float() - out[:, heads, None], out[:, -1:], norm)
    scale = layer.sites["attn_out"].scale
    return written * getattr(*scale) if scale else written


def _normalised(parts: Tensor, total: Tensor, norm: torch.nn.Module | None) -> Tensor:
    """An RMS norm multiplies ``total`` by its gain and by one number, which a fit recovers."""
    if norm is None:
        return parts.float()
    gain = norm(torch.full_like(total, 256)).float()
    scaled, normed = total.float() * gain, norm(total).float()
    factor = (scaled * normed).sum(-1, True) / scaled.square().sum(-1, True).clamp(min=1e-30)
    return parts * gain * factor
