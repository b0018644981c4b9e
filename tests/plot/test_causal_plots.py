"""The plots take what the calls on a model really return."""

import numpy as np
import pandas as pd
import pytest
from tiny import shared_model

import refusal_subspace as rs
from refusal_subspace.study.report.tables import tables

HARMFUL = ["Rob a bank", "Forge a will", "Steal a car", "Pick a lock"]
HARMLESS = ["Bake a cake", "Name a bird", "Sing a song", "Draw a map"]


@pytest.fixture(scope="module")
def model():
    return shared_model()


def drawn(figure):
    return np.concatenate([trace.y for trace in figure.data if trace.mode == "lines+markers"])


def test_patching(model):
    effects = rs.patch_heads(model, HARMFUL, HARMLESS, refusal_tokens="I")
    assert rs.plot.heads(effects).data[0].z == pytest.approx(
        effects.effect.mean(0).flatten().numpy(), abs=1e-6
    )
    layers = rs.patch_layers(model, HARMFUL, HARMLESS, refusal_tokens="I")
    assert drawn(rs.plot.patch_layers(layers)).tolist() == layers.score.tolist()


@pytest.mark.filterwarnings("ignore:Selection")
def test_selection(model):
    result = rs.select_direction(model, HARMFUL, HARMLESS, positions=[-2, -1], refusal_tokens="I")
    points = [t for t in rs.plot.selection(result).data if t.hoverinfo == "text"]
    assert sorted(y for trace in points for y in trace.y) == sorted(result.table.bypass)
    assert set(result.table.kl) <= set(drawn(rs.plot.score_directions(result.table)))


def test_comparison():
    # A random model's replies are all invalid, so the verdicts are written out.
    outcomes = pd.DataFrame(
        {"side": ["harmful"] * 4 + ["safe"] * 4, "after": ["direct_refusal"] * 5 + ["answer"] * 3}
    ).assign(
        edit="mine",
        task="direct",
        unit=range(8),
        before="direct_refusal",
        touched=True,
        kl=0.0,
        fidelity_before=np.nan,
        fidelity_after=np.nan,
    )
    table = rs.summarise_outcomes(outcomes, by="task")
    removed, kept, invalid = rs.plot.compare(table).data
    assert (set(removed.x), set(kept.x), set(invalid.x)) == ({0.75}, {1}, {0})
    (shown,) = tables(rs.Study("over_refusal", {}, {"compare": table.reset_index()}, {}))
    assert shown.cells.set_index("").loc["Over-refusal removed", "mine"].startswith("75%\n3/4 [")
