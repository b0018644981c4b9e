"""Refusing, before any long work, what cannot be done right on a model."""

from collections.abc import Iterable

from ..values.edits import Step
from ..values.space import WRITES, Origin, check_same_model
from . import checks
from .families import Point
from .network import Network


def check_site(network: Network, site: str, layers: tuple[int, ...] | None) -> list[Point]:
    """A site's points, if the model has them and they are what their name says."""
    points = network.family.points(site, layers)
    if site in ("attn_out", "mlp_out", WRITES):
        with network.lock:
            # The user's own code may write to the stream on purpose, and would see the check.
            if network.findings.ablation is None and network.checkable:
                network.findings.ablation = checks.ablation(network)
        if network.findings.ablation:
            raise ValueError(
                f"Ablation, attn_out and mlp_out would be wrong on this model: "
                f"{network.findings.ablation}. resid_pre can still be captured and steered."
            )
    return points


def check_steps(network: Network, steps: Iterable[Step]) -> None:
    """Raise unless the model has each step's places, at the width that the step expects."""
    for site, layers, width in {(step.site, step.layers, step.width) for step in steps}:
        for point in check_site(network, site, layers):
            if width not in (None, point.width):
                what = site if site == "mlp_neurons" else "d_model"
                raise ValueError(
                    f"This edit is {width} wide, but the model's {what} is {point.width}."
                )


def check_origins(network: Network, steps: Iterable[Step], name: str) -> None:
    """Raise unless each step was fitted on this model, or does not say."""
    origins = {step.origin.fingerprint: step.origin for step in steps if step.origin}
    if origins:
        here = Origin(name, network.identity.fingerprint(network))
        for fingerprint in origins.keys() - {here.fingerprint}:
            if not network.identity.continues(network, fingerprint):
                check_same_model(origins[fingerprint], here)
