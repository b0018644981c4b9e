"""A group's leading principal components as a subspace, and the angles between two."""

import numpy as np
import pandas as pd
import torch
from scipy.linalg import subspace_angles

from ..values import Activations, Subspace, check_same_space
from ..values.errors import expect
from .gram import gram, mean, principal_axes
from .inputs import one_layer
from .resample import NAN
from .spectrum import Groups, components_needed, pick_series, variance_shares
from .threads import one_thread_if_small


@one_thread_if_small
def subspace(
    acts: Activations,
    layer: int,
    *,
    rank: int | None = None,
    centre: str = "own",
    groups: Groups = None,
) -> Subspace:
    """The leading principal components of one layer, as a value that `rs.ablate` takes.

    Examples:
        >>> len(rs.subspace(acts, 2, rank=3, groups="over_refusal").basis)
        3

    `rank` defaults to n80. `centre` and `groups` are as in `dimensionality`.
    """
    series, reference = pick_series(acts, None, centre, groups)
    (part,) = series.values()
    x = one_layer(layer, part, *reference)
    x = x[: len(part)] - mean(x[len(part) :] if reference else x).astype(x.dtype)
    shares = variance_shares([gram(x if len(x) <= x.shape[1] else x.T)], min(x.shape))
    available = int(np.sum(shares > 1e-6 * shares.max()))
    if rank is None:
        rank = int(np.ceil(components_needed(shares)[0]))
    if not 1 <= rank <= available:
        raise ValueError(
            f"rank must be from 1 to {available}, all that these {len(part)} prompts span at layer "
            f"{layer}, not {rank}."
        )
    # Orthonormal in float64, so that Subspace keeps the components in order.
    basis = torch.linalg.qr(torch.from_numpy(principal_axes(x, rank)[1]).double().T).Q.T
    return Subspace(basis, layer=layer, site=acts.site, origin=acts.origin)


@one_thread_if_small
def principal_angles(
    s: Subspace, t: Subspace, *, resamples: int = 20, seed: int = 0
) -> pd.DataFrame:
    """The principal angles between two subspaces, smallest first.

    Examples:
        >>> s = rs.subspace(acts, 2, rank=2, groups="over_refusal")
        >>> rs.principal_angles(s, s).degrees.round().tolist()
        [0.0, 0.0]

    Returns:
        `component` (from 1), `degrees`, and `null`: the mean angle if `t` were uniformly random.
    """
    expect(s, Subspace, "s")
    expect(t, Subspace, "t")
    check_same_space(s, t)
    first, second = (space.basis.cpu().double().numpy().T for space in (s, t))

    def degrees(other: np.ndarray) -> np.ndarray:
        return np.degrees(subspace_angles(first, other))[::-1]

    rng, angles = np.random.default_rng(seed), degrees(second)
    nulls = [degrees(rng.standard_normal(second.shape)) for _ in range(resamples)]
    null = np.mean(nulls, axis=0) if nulls else NAN
    return pd.DataFrame({"component": np.arange(len(angles)) + 1, "degrees": angles, "null": null})
