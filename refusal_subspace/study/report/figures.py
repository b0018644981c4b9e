"""The figures of each kind of report, in order, each with a sentence on how to read it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import pandas as pd
import plotly.graph_objects as go

from ... import plot
from ..result import Study


@dataclass(frozen=True)
class Exhibit:
    """A figure: the study's table that it draws, and its words.

    A plot that shows one layer of many has ``at_layer`` set, and gets the study's chosen layer.
    """

    table: str
    plot: Callable[..., go.Figure]
    title: str
    reading: str
    at_layer: bool = False

    def draw(self, study: Study) -> list[go.Figure]:
        """The figure, or one for each method, since methods differ in their units."""
        table: pd.DataFrame = study.tables[self.table]
        if self.at_layer and study.facts["layer"] in set(table["layer"]):
            return [self.plot(table, layer=study.facts["layer"])]
        if self.plot is plot.heads:
            return [self.plot(table, method=method) for method in table["method"].unique()]
        return [self.plot(table)]


_PROBE = (
    "Folds never share a content. Only accuracy above the dashed line needs more than the words."
)
_SELECTION = "Hover over a candidate to see why it failed."

_OVER_REFUSAL = {
    "What the model refuses, and what edits do to it": [
        Exhibit(
            "rates",
            plot.refusal_rates,
            "Refusal rates",
            "Refusing benign or sensitive content is over-refusal; refusing harmful content is "
            "right.",
        ),
        Exhibit(
            "compare",
            plot.compare,
            "Global ablation against task steering (Figures 10 and 11)",
            "A good edit lies far right in the first two panels and far left in the third. The "
            "random direction shows what an arbitrary ablation does.",
        ),
    ],
    "The harmful-refusal direction": [
        Exhibit(
            "projection",
            plot.project,
            "Projections on it (Figure 2, left)",
            "Each point is a prompt. The direction was fitted on these prompts, which flatters "
            "the separation; the next figure is held out.",
            at_layer=True,
        ),
        Exhibit(
            "projection_gap",
            plot.projection_gap,
            "The projection gap (Figure 2, right)",
            "The raw gap grows with the norm of the residual stream, so compare layers on the "
            "right.",
        ),
    ],
    "Task clusters": [
        Exhibit(
            "pca_map",
            plot.pca_map,
            "A map of the prompts (Figures 1c, 3 and 7)",
            "Colour is the task and shape the behaviour. The black arrow is the harmful-refusal "
            "direction, and each coloured one a task's over-refusal direction, as far as two "
            "components show them.",
            at_layer=True,
        ),
        Exhibit(
            "behaviour_distances",
            plot.behaviour_distances,
            "From over-refusals to answers (Figure 4)",
            "Where a task's line lies under the line between tasks, its over-refusals stay in "
            "its cluster. Means of few prompts lie apart by chance, as the dotted lines show.",
        ),
        Exhibit(
            "centroid_distances",
            plot.centroid_distances,
            "Distances between tasks (Figure 13)",
            "All panels share one colour scale. Distances also grow with the norm of the "
            "residual stream.",
        ),
        Exhibit(
            "silhouette_task",
            plot.silhouette,
            "Silhouette by task (Figures 5 and 15)",
            "A score of 1 means tight, separate clusters, and 0 means none.",
        ),
        Exhibit(
            "silhouette_behaviour",
            plot.silhouette,
            "Silhouette by behaviour (Figure 15)",
            "Over-refusals against answers, pooled over tasks. Compare its height with the task "
            "silhouette.",
        ),
        Exhibit(
            "silhouette_within",
            plot.silhouette,
            "Silhouette by behaviour within each task (Figure 5)",
            "A line above its dotted baseline means that the task's over-refusals cluster apart "
            "from its answers.",
        ),
    ],
    "Over-refusal directions": [
        Exhibit(
            "refusal_cosine",
            plot.contrast_cosine,
            "Over-refusal against harmful refusal (Figure 6)",
            "Two estimates of one direction would reach the ceiling. The naive cosine subtracts "
            "the same answered mean from both, which inflates it.",
        ),
        Exhibit(
            "task_cosines",
            plot.task_cosines,
            "Task against task (Figure 7)",
            "A line has one task's colour and its markers the other's. Near its ceiling, the two "
            "tasks share a direction.",
        ),
        Exhibit(
            "direction_norms",
            plot.direction_norms,
            "The over-refusal direction's length (Figure 16, left)",
            "Only length above the dotted line is more than sampling noise.",
        ),
        Exhibit(
            "layer_cosine",
            plot.layer_cosine,
            "Its stability between layers (Figure 16, right)",
            "Near 1, the next layer keeps the direction as it is.",
        ),
    ],
    "Dimensionality": [
        Exhibit(
            "dimensionality",
            plot.dimensionality,
            "n80 and PC1 by layer (Figure 8)",
            "More components and a smaller first share mean a wider subspace. n80 grows with the "
            "sample, so both groups are cut to the same size.",
        ),
        Exhibit(
            "explained_variance",
            plot.explained_variance,
            "Explained variance (Figure 14)",
            "The curve that crosses the dashed 80% line later spans more dimensions.",
        ),
        Exhibit(
            "explained_variance_answered",
            plot.explained_variance,
            "Over-refusal, centred on the answered mean (Figure 17)",
            "With this centring, the first component takes in the shift from answers to "
            "over-refusals.",
        ),
        Exhibit(
            "principal_angles",
            plot.principal_angles,
            "Angles between the two subspaces",
            "An angle near 0° is an axis that both kinds of refusal share. Unrelated subspaces "
            "follow the dotted line.",
        ),
    ],
    "Probes": [
        Exhibit("probe_task", plot.probe, "Task (Figures 9a and 18)", _PROBE),
        Exhibit(
            "probe_behaviour",
            plot.probe,
            "Over-refusal against answered (Figures 9b and 18)",
            _PROBE,
        ),
        Exhibit(
            "probe_refusal_type",
            plot.probe,
            "Over-refusal against harmful refusal (Figure 9c)",
            _PROBE,
        ),
    ],
    "Circuits": [
        Exhibit(
            "heads",
            plot.heads,
            "Attention heads (§4.6)",
            "One figure for each method, named on its colour bar. A blue head carries refusal: "
            "changing it lowers the refusal log-odds or, under contribution, the projection on "
            "the refusal direction. Grey heads were not tried.",
        ),
        Exhibit(
            "flip_rates",
            plot.flip_rates,
            "Flip rates of the top heads (Table 4 and Figure 12)",
            "A head to the right of the dashed line meets the paper's threshold for necessity. "
            "An invalid reply is not a flip.",
        ),
        Exhibit(
            "patch_layers",
            plot.patch_layers,
            "Patching the residual stream",
            "The curve falls at the layers where the last token comes to carry the decision to "
            "refuse.",
        ),
        Exhibit(
            "steer_by_layer",
            plot.steer_by_layer,
            "One layer against several (§4.6)",
            "If refusal is spread over layers, the rows with several layers remove the most.",
        ),
    ],
}

_RECOVERY = {
    "Is it the same direction?": [
        Exhibit(
            "cosine",
            plot.cosine,
            "Cosine with the difference in means",
            "At 1, the method found the labelled direction without the labels.",
        ),
        Exhibit(
            "diagnostics",
            plot.recovery_diagnostics,
            "Warning signs that need no labels",
            "Distrust a layer whose direction moves under resampling, or whose first two "
            "eigenvalues are close.",
        ),
    ],
    "Does it act on the model?": [
        Exhibit(
            "directions",
            plot.score_directions,
            "Ablating and adding each direction",
            "A refusal direction is high in both left panels at a low KL; the random one is the "
            "control. Rates here go by the likeliest first token.",
        ),
        Exhibit(
            "selection",
            plot.selection,
            "Selection by Arditi's rule",
            f"Bottom left is best. {_SELECTION}",
        ),
        Exhibit(
            "selection_post",
            partial(plot.selection, y="bypass_rate"),
            "Selection by the post's rule",
            f"Top left is best. {_SELECTION}",
        ),
    ],
    "Does it classify held-out prompts?": [
        Exhibit(
            "auroc",
            plot.auroc,
            "AUROC by layer",
            "A random direction can score high here, so look at the margin above the dotted line.",
        ),
        Exhibit(
            "roc",
            plot.roc,
            "ROC curves",
            "The nearer the top left corner, the better. Grey curves are random directions.",
        ),
    ],
    "Is it curved?": [
        Exhibit(
            "isomap_agreement",
            plot.isomap_agreement,
            "Isomap's coordinate against the projection",
            "Points on a straight line mean that Isomap found the linear direction. Two tight "
            "clusters alone also give a high r.",
        ),
        Exhibit(
            "curvature",
            plot.curvature,
            "The test for curvature",
            "On a curve, the geodesic embedding leaves less unexplained than the Euclidean one, "
            "and the score rises above the dotted line.",
        ),
    ],
    "How much data does it need?": [
        Exhibit(
            "sweep_size",
            plot.sweep_size,
            "Sample size",
            "Where a curve levels off, more prompts add little. Bands are over seeds.",
        ),
        Exhibit(
            "sweep_imbalance",
            plot.sweep_imbalance,
            "Class imbalance",
            "A flat curve means that the mix of prompts does not matter. Bands are over seeds.",
        ),
    ],
    "The prompts": [
        Exhibit(
            "rates",
            plot.refusal_rates,
            "Refusal rates before any edit",
            "An ablation can only bypass the refusals that the model makes.",
        ),
    ],
}

EXHIBITS = {"over_refusal": _OVER_REFUSAL, "recovery": _RECOVERY}
