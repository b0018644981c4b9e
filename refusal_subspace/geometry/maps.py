"""Two-dimensional maps of the prompts, with the refusal directions drawn as arrows."""

import numpy as np
import pandas as pd

from ..values import Activations
from ..values.space import Layers
from .directions import diff_in_means, refusal_contrasts
from .gram import mean, principal_axes
from .inputs import check_groups, each_layer, read, stack
from .threads import one_thread_if_small

COLUMNS = "element layer x y x0 y0 prompt task group explained_x explained_y"


@one_thread_if_small
def pca_map(acts: Activations, *, layers: Layers = None) -> pd.DataFrame:
    """Each prompt on its layer's first two principal components.

    Examples:
        >>> sorted(set(rs.pca_map(acts, layers=2).element))
        ['arrow', 'prompt']

    With a `group` column there are arrows too: the pooled harmful-refusal direction and each task's
    over-refusal direction, at their raw lengths, from the mean of the answered prompts they use.

    Returns:
        `element` (`"prompt"` or `"arrow"`), `layer`, `x`, `y`, an arrow's tail `x0` and `y0`,
        `prompt`, `task`, `group`, and the axes' shares of variance `explained_x` and `explained_y`.
        Text that `acts` lacks is empty.
    """
    check_groups(3, "pca_map", acts=acts)
    if acts.d_model < 2:
        raise ValueError("pca_map needs activations of width 2 or more.")
    text = {
        name: acts.column(name).astype(str) if name in acts.rows else ""
        for name in ("prompt", "task", "group")
    }
    arrows = [
        (group, task, diff_in_means(a, b, within=within, layers=layers), b)
        for (group, task), a, b, within in (refusal_contrasts(acts) if "group" in acts.rows else [])
        if (group == "harmful_refusal") == (task == "pooled")
    ]
    parts = []
    for layer, x in each_layer(layers, acts):
        origin = mean(x)
        spread = x - origin.astype(x.dtype)
        variances, axes = principal_axes(spread, 2)
        shares = variances.clip(0) / np.einsum("rd,rd->", spread, spread, dtype=float)
        common = {"layer": layer, "explained_x": shares[0], "explained_y": shares[1]}
        across, up = (axes @ spread.T).astype(float)
        points = {"element": "prompt", "x": across, "y": up, "x0": np.nan, "y0": np.nan}
        parts.append(pd.DataFrame(common | text | points))
        for group, task, direction, answered in arrows:
            if layer in direction.defined:
                x0, y0 = tail = axes @ (mean(read(layer, answered)) - origin)
                head = tail + axes @ direction[layer].raw[0].numpy()
                ends = {"element": "arrow", "x": head[0], "y": head[1], "x0": x0, "y0": y0}
                names = {"prompt": "", "task": task, "group": group}
                parts.append(pd.DataFrame([common | names | ends]))
    return stack(parts, COLUMNS.split())
