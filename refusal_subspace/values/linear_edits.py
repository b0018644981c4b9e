"""The edits made from directions: projection, addition, and the two combined.

Each takes its device and dtype from the activation that it meets, and projects in float32.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cache

import torch
from jaxtyping import Float
from torch import Tensor

from .activations import Activations
from .direction import Direction, Subspace
from .edits import Edit, Positions, Step, Visit
from .errors import choose, expect
from .space import HOOK_SITES, Layers, as_layers, check_same_space
from .storage import digest


def on_device(tensor: Tensor) -> Callable[[torch.device], Tensor]:
    """Copy ``tensor`` to each device once, not at every layer of every step of decoding."""

    @cache
    @torch.inference_mode(False)
    def place(device: torch.device) -> Tensor:
        return tensor.to(device, copy=True)

    return place


def _projection(basis: Float[Tensor, "rank d_model"]) -> Callable[[Tensor, Visit], Tensor]:
    placed = on_device(basis)

    def project_out(x: Tensor, _: Visit) -> Tensor:
        wide = x.to(torch.promote_types(x.dtype, torch.float32))
        b = placed(x.device).to(wide.dtype)
        if len(b) == 1:  # Computes in the wider type, with no wide copy of the result.
            return x.addcmul_((wide @ b[0])[:, None], b, value=-1)
        return wide.addmm_((wide @ b.T).to(wide), b, alpha=-1)  # Autocast narrows the product.

    return project_out


def _addition(vector: Float[Tensor, " d_model"]) -> Callable[[Tensor, Visit], Tensor]:
    placed = on_device(vector)
    return lambda x, _: x.add_(placed(x.device))


def _step(
    source: Direction | Subspace,
    site: str,
    layers: tuple[int, ...] | None,
    change: Callable[[Tensor, Visit], Tensor],
    positions: Positions,
) -> Step:
    if source.site == "input_norm":
        raise ValueError(
            "This was fitted at input_norm, whose learned gain makes it a different basis from the "
            "residual stream. Fit it at resid_pre, or convert with `.moved(site='resid_pre')`."
        )
    return Step(site, layers, change, positions, source.origin, source.d_model, pure=True)


def ablate(
    direction: Direction | Subspace, *, layers: Layers = None, positions: Positions = None
) -> Edit:
    """Project a direction or subspace out of the residual stream (the paper's equation 3).

    Examples:
        >>> r = rs.diff_in_means(acts.where(refused=True), acts.where(refused=False))
        >>> rs.ablate(r[2])
        Edit(ablate layer 2's diff_in_means)

    Args:
        direction: One layer's direction, or a subspace. With ``layers``, a direction of many
            layers gives each of those layers its own vector.
        layers: The blocks whose input and whose two outputs are cleared. By default, all.
        positions: The tokens to edit. By default, all.
    """
    expect(direction, (Direction, Subspace), "direction")
    chosen = None if layers is None else as_layers(layers)
    if isinstance(direction, Subspace):
        name = f"a rank-{direction.rank} subspace"
        parts = [(direction.basis, chosen)]
    elif chosen is None or len(direction.layers) == 1:
        name = f"layer {direction.layer}'s {direction.name}"
        parts = [(direction.vector[None], chosen)]
    else:
        name = direction.name
        parts = [(direction[layer].vectors, (layer,)) for layer in chosen]
    # resid_mid would be the obvious hook, but on a bridge it misses the skip connection.
    steps = tuple(
        _step(direction, site, where, _projection(basis), positions)
        for basis, where in parts
        for site in ("resid_pre", "attn_out", "mlp_out")
        if where != ()
    )
    name = f"ablate {name}" + ("" if chosen is None else f" at layers {list(chosen)}")
    return Edit(steps, name, digest(name, positions, *(basis for basis, _ in parts)))


def steer(
    direction: Direction,
    strength: float = 1.0,
    *,
    layers: Layers = None,
    positions: Positions = None,
) -> Edit:
    """Add a direction at the site where it was fitted.

    Examples:
        >>> r = rs.diff_in_means(acts.where(refused=True), acts.where(refused=False))
        >>> rs.steer(r, strength=0.5, layers=[2, 3], positions=slice(-1, None))
        Edit(steer 0.5 x diff_in_means at layers [2, 3])

    Args:
        direction: One layer's direction. With ``layers``, a direction of many layers gives each
            of those layers its own vector.
        strength: 1.0 adds the raw mean difference.
        layers: By default, the direction's own layer.
        positions: The tokens to edit. By default, all.
    """
    expect(direction, Direction, "direction")
    if not math.isfinite(strength):
        raise ValueError(f"strength must be a finite number, not {strength}.")
    chosen = as_layers(direction.layer if layers is None else layers)
    steps = []
    for layer in chosen:
        one = direction if len(direction.layers) == 1 else direction[layer]
        change = _addition(strength * one.norm * one.vector)
        steps.append(_step(direction, direction.site, (layer,), change, positions))
    name = f"steer {strength:g} x {direction.name} at layers {list(chosen)}"
    key = digest(name, strength, positions, direction.site, direction.raw)
    return Edit(tuple(steps) if strength else (), name, key)


def edit(
    function: Callable[[Tensor], Tensor],
    *,
    site: str = "resid_pre",
    layers: Layers = None,
    positions: Positions = None,
) -> Edit:
    """Make an edit from a function of your own.

    Examples:
        >>> clip = rs.edit(lambda x: x.clamp(-1, 1), site="mlp_out", layers=[1])
        >>> float(model.capture("Hi", site="mlp_out", layers=1, edit=clip).values.abs().max()) <= 1
        True

    Args:
        function: Maps activations ``[token, d_model]`` to new ones. It must treat each token by
            itself, since tokens of many prompts arrive together. To mix positions, add an
            ordinary hook to ``model.lens``.
        site: Any site, or ``"z"`` for the heads' outputs, ``[token, head * d_head]``.
        layers: By default, all.
        positions: The tokens to edit. By default, all.
    """
    if not callable(function):
        raise TypeError(f"`function` must be callable, not {type(function).__name__}.")
    chosen = None if layers is None else as_layers(layers)
    site = choose(site, HOOK_SITES, "site")
    step = Step(site, chosen, lambda x, _: function(x.clone()), positions)
    name = f"{getattr(function, '__name__', 'function')} at {site}"
    return Edit(() if chosen == () else (step,), name)


def ablate_orthogonalised(
    over_refusal: Direction, harmful_refusal: Direction, *, strength: float = 1.0
) -> Edit:
    """False-refusal ablation (Wang et al. 2025): ablate ``w - strength * proj_r(w)``.

    Examples:
        >>> r = rs.refusal_directions(acts)
        >>> rs.ablate_orthogonalised(r["over_refusal", "pooled"][2], r["harmful_refusal", "pooled"][2])
        Edit(ablate layer 2's orthogonalised over-refusal direction)
    """  # noqa: E501
    expect(over_refusal, Direction, "over_refusal")
    expect(harmful_refusal, Direction, "harmful_refusal")
    check_same_space(over_refusal, harmful_refusal)
    w, r = over_refusal.vector, harmful_refusal.vector
    name = "orthogonalised over-refusal direction"
    return ablate(Direction.from_raw(w - strength * (w @ r) * r, like=over_refusal, name=name))


def affine_edit(direction: Direction, harmless: Activations, *, strength: float = 0.0) -> Edit:
    """Affine concept editing: ``h - proj_r(h) + proj_r(mean harmless) + strength * r``.

    Examples:
        >>> answered = acts.where(refused=False)
        >>> rs.affine_edit(rs.diff_in_means(acts.where(refused=True), answered)[2], answered)
        Edit(affine edit of diff_in_means at layer 2)
    """
    expect(direction, Direction, "direction")
    expect(harmless, Activations, "harmless")
    check_same_space(direction, harmless)
    harmless.require(1, "An affine edit")
    r, layer = direction.vector, direction.layer
    target = harmless.layer(layer).mean(0) @ r + strength * direction.norm
    clear = _step(direction, direction.site, (layer,), _projection(r[None]), None)
    steps = (clear, replace(clear, change=_addition(target * r)))
    return Edit(
        steps,
        f"affine edit of {direction.name} at layer {layer}",
        digest(layer, direction.site, r, target),
    )
