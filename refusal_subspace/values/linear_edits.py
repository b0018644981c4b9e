"""The edits made from directions: projection, addition, and the two combined."""

import math
from collections.abc import Callable
from dataclasses import replace

from jaxtyping import Float
from torch import Tensor

from .activations import Activations
from .changes import Add, Call, ProjectOut
from .direction import Direction, Subspace
from .edits import Change, Edit, Positions, Step
from .errors import choose, expect
from .space import HOOK_SITES, WRITES, Layers, as_layers, check_same_space


def _step(
    source: Direction | Subspace,
    site: str,
    layers: tuple[int, ...] | None,
    change: Change,
    positions: Positions,
) -> Step:
    if source.site == "input_norm":
        raise ValueError(
            "This was fitted at input_norm, whose learned gain makes it a different basis from the "
            "residual stream. Fit it at resid_pre, or convert with `.moved(site='resid_pre')`."
        )
    if source.site == "mlp_neurons" != site:
        raise ValueError(
            "This was fitted on MLP neurons, which are not the residual stream. Use rs.steer, or "
            "rs.edit(function, site='mlp_neurons')."
        )
    return Step(site, layers, change, positions, source.origin, source.d_model)


def _sparing(basis: Float[Tensor, "rank d"], coordinates: list[int]) -> Float[Tensor, "rank d"]:
    """The nearest subspace that has no weight on some coordinates, if it has any elsewhere."""
    rest = basis.clone()
    rest[:, coordinates] = 0
    return Subspace(rest, layer=0).basis if coordinates and rest.any() else basis


def ablate(
    direction: Direction | Subspace,
    *,
    layers: Layers = None,
    positions: Positions = None,
    spare_massive: bool = False,
) -> Edit:
    """Project a direction or subspace out of the residual stream (the paper's equation 3).

    Examples:
        >>> r = rs.diff_in_means(acts.where(refused=True), acts.where(refused=False))
        >>> rs.ablate(r[2])
        Edit(ablate layer 2's diff_in_means)

    Args:
        direction: One layer's direction, or a subspace. With ``layers``, a direction of many
            layers gives each of those layers its own vector.
        layers: The blocks whose input and whose writes to the stream are cleared. By default, all.
        positions: The tokens to edit. By default, all.
        spare_massive: Leave alone the model's massive coordinates, ``direction.origin.massive``.
            That can do far less damage, but can also leave refusals in place.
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
    spared = list(direction.origin.massive if direction.origin and spare_massive else ())
    name += f" sparing coordinates {spared}" if spared else ""
    steps = tuple(
        _step(direction, site, where, ProjectOut(_sparing(basis, spared)), positions)
        for basis, where in parts
        for site in ("resid_pre", WRITES)
        if where != ()
    )
    return Edit(steps, f"ablate {name}" + ("" if chosen is None else f" at layers {list(chosen)}"))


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
        change = Add(strength * one.norm * one.vector)
        steps.append(_step(direction, direction.site, (layer,), change, positions))
    name = f"steer {strength:g} x {direction.name} at layers {list(chosen)}"
    return Edit(tuple(steps) if strength else (), name)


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
    step = Step(site, chosen, Call(function), positions)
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
    clear = _step(direction, direction.site, (layer,), ProjectOut(r[None]), None)
    steps = (clear, replace(clear, change=Add(target * r)))
    return Edit(steps, f"affine edit of {direction.name} at layer {layer}")
