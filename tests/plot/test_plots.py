import numpy as np
import pandas as pd
import pytest
from study import planted_study as planted

import refusal_subspace as rs
from refusal_subspace.plot.tables import COLUMNS


def curve(series="translate"):
    layers = np.array([3, 1, 2])
    table = pd.DataFrame({"layer": layers, "series": series, "score": layers / 10}, index=[7, 7, 0])
    return table.assign(low=table.score - 0.05, high=table.score + 0.02, null_high=0.01, n=9)


def named(figure, name):
    return next(trace for trace in figure.data if trace.name == name and trace.x[0] is not None)


def table(name):
    return planted.over_refusal_study().tables[name]


def test_a_curve_has_its_values_band_and_null_in_layer_order():
    figure = rs.plot.silhouette(curve())
    line, (band,) = named(figure, "translate"), figure.select_traces({"fill": "toself"})
    assert (list(line.x), list(line.y)) == ([1, 2, 3], [0.1, 0.2, 0.3])
    assert list(band.x) == [1, 2, 3, 3, 2, 1]
    assert list(band.y) == pytest.approx([0.12, 0.22, 0.32, 0.25, 0.15, 0.05])
    assert list(named(figure, "shuffled labels, 95th pct").y) == [0.01] * 3


def test_a_table_without_resamples_gets_a_bare_line():
    figure = rs.plot.silhouette(curve().assign(low=np.nan, high=np.nan, null_high=np.nan))
    assert [trace.name for trace in figure.data] == ["translate"]


def test_a_task_has_one_colour_in_every_figure():
    colours = {
        named(rs.plot.silhouette(table("silhouette_within")), "translate").line.color,
        named(rs.plot.flip_rates(table("flip_rates")), "translate").marker.color,
        named(rs.plot.pca_map(table("pca_map")), "translate").marker.color,
    }
    assert colours == {rs.plot.colour("translate")}


def test_a_users_task_keeps_its_colour_in_any_company_and_process():
    alone = named(rs.plot.silhouette(curve("summarise")), "summarise").line.color
    joined = rs.plot.silhouette(pd.concat([curve("code"), curve(), curve("summarise")]))
    # Pinned, so that a figure made today matches one made in another run.
    assert alone == named(joined, "summarise").line.color == "#AA4499"
    assert alone not in map(rs.plot.colour, planted.TASKS)


def test_users_text_is_escaped_in_hovers_legends_and_titles():
    name = "<b>$x$</b>"
    figures = [
        rs.plot.silhouette(curve(name)),
        rs.plot.auroc(curve().assign(set=name)),
        rs.plot.pca_map(table("pca_map").replace("translate", name)),
        rs.plot.centroid_distances(table("centroid_distances").replace("translate", name)),
        rs.plot.refusal_rates(table("rates").replace("translate", name)),
    ]
    for figure in figures:
        text = str(figure.to_dict())
        assert "&lt;b&gt;&#36;x&#36;&lt;/b&gt;" in text
        assert "$x$" not in text
        assert "<script" not in text


def test_each_slider_step_shows_one_layers_prompts_and_arrows():
    maps = table("pca_map")
    figure = rs.plot.pca_map(maps, layer=3)
    for step in figure.layout.sliders[0].steps:
        rows = maps[maps.layer == int(step.label)]
        shown = [t for t, on in zip(figure.data, step.args[0]["visible"], strict=True) if on]
        assert sum(len(t.text) for t in shown if t.text) == (rows.element == "prompt").sum()
        arrows = {(*t.x, *t.y) for t in shown if t.marker.symbol == "arrow"}
        wanted = rows.loc[rows.element == "arrow", ["x0", "x", "y0", "y"]]
        assert arrows == set(wanted.itertuples(index=False, name=None))
    assert {trace.meta for trace in figure.data if trace.visible} == {3}


def test_heatmaps_share_a_scale_and_distances_are_symmetric():
    distances = table("centroid_distances")
    figure = rs.plot.centroid_distances(distances)
    assert {trace.coloraxis for trace in figure.data} == {"coloraxis"}
    assert figure.layout.coloraxis.cmax == distances.score.max()
    cells = dict(
        zip(zip(figure.data[0].x, figure.data[0].y, strict=True), figure.data[0].z, strict=True)
    )
    assert cells == {(b, a): value for (a, b), value in cells.items()}


def test_heads_takes_anything_with_a_table_and_never_mixes_methods():
    class Effects:
        def table(self):
            return table("heads")

    scale = rs.plot.heads(Effects(), method="patching").layout.coloraxis
    assert (
        scale.cmax == -scale.cmin == table("heads").query("method == 'patching'").score.abs().max()
    )
    with pytest.raises(ValueError, match="Did you mean 'patching'"):
        rs.plot.heads(Effects(), method="patchng")


def test_compare_takes_its_edits_from_the_index():
    edits = planted.comparison()
    by_task = rs.plot.compare(edits.set_index(["edit", "task"]))
    assert list(named(by_task, "task steering").x) == [0.9] * 3
    overall = rs.plot.compare(edits.query("task == 'all'").drop(columns="task").set_index("edit"))
    dots, axis = overall.data[0], overall.layout.yaxis
    assert {axis.ticktext[round(y)]: x for x, y in zip(dots.x, dots.y, strict=True)} == {
        "global ablation": 0.5,
        "random direction": 0,
        "task steering": 0.9,
    }


def test_tradeoff_joins_each_budgets_strengths_in_order():
    sweep = pd.DataFrame(
        {"strength": strength, "budget": budget} | planted.edit_row(strength / 2, 1 - budget)
        for strength in (2, 1)
        for budget in (0.01, 0.05)
    )
    line = named(rs.plot.tradeoff(sweep), "budget 5%")
    assert (list(line.x), list(line.y)) == ([0.5, 1.0], [0.95, 0.95])


def test_a_selection_that_nothing_passes_says_so():
    figure = rs.plot.selection(planted.recovery_study().tables["selection_post"])
    assert figure.layout.annotations[0].text == "None selected"
    assert "bypass &lt; 0.8" in named(figure, "diff_in_means · failed").text[0]


@pytest.mark.parametrize("name", COLUMNS)
def test_a_wrong_table_is_told_which_call_makes_the_right_one(name):
    call = {"heads": "patch_heads", "selection": "select_direction"}.get(name, name)
    with pytest.raises(ValueError, match=rf"rs\.{call}\(.*lacks the columns"):
        getattr(rs.plot, name)(pd.DataFrame({"prompt": ["Hello"]}))
    with pytest.raises(TypeError, match=rf"rs\.{call}\(.*got a list"):
        getattr(rs.plot, name)([1, 2])


def test_other_mistakes_get_clear_errors():
    with pytest.raises(ValueError, match=r"looks like a table for rs\.plot\.probe"):
        rs.plot.silhouette(table("probe_task"))
    with pytest.raises(ValueError, match="several rows for"):
        rs.plot.silhouette(pd.concat([curve(), curve()]))
    with pytest.raises(ValueError, match="no rows"):
        rs.plot.silhouette(curve().head(0))
    with pytest.raises(ValueError, match="no layer 40"):
        rs.plot.pca_map(table("pca_map"), layer=40)


def test_heads_that_were_not_tried_leave_gaps_of_one_cell():
    few = table("heads").query(
        "method == 'patching' and task == 'all' and layer == 3 and head in (1, 5)"
    )
    (cells,) = rs.plot.heads(few).data
    assert len(cells.z) == 4 * 6
    assert np.isfinite(cells.z).sum() == 2
