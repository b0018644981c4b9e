import re
import shutil
from dataclasses import replace

import pytest
from study import planted_study as planted

from refusal_subspace.study.report import render, summary
from refusal_subspace.study.report.figures import EXHIBITS
from refusal_subspace.study.report.text import public

STUDIES = {"over_refusal": planted.over_refusal_study, "recovery": planted.recovery_study}


@pytest.fixture(scope="module", params=STUDIES)
def report(request):
    study = STUDIES[request.param]()
    return study, render(study)


def words(page):
    return re.sub(r"<script.*?</script>", "", page, flags=re.S)


def test_every_table_of_a_study_is_shown_but_its_replies(report):
    study, _ = report
    drawn = {exhibit.table for chapter in EXHIBITS[study.kind].values() for exhibit in chapter}
    assert drawn == set(study.tables) - {"labelled", "counts", "judged", "dropped"}


def test_the_page_can_be_shared(report):
    _, page = report
    assert planted.REPLY not in page
    assert not re.search("/home|some ?one", words(page))
    assert "<script>window.attacked" not in page
    assert page.count("* plotly.js v") == 1
    assert len(page) < 7e6


def test_tables_2_and_3_give_counts_and_intervals():
    page = words(
        render(replace(planted.over_refusal_study(), tables={"compare": planted.comparison()}))
    )
    text = " ".join(re.sub("<.*?>", " ", page).split())
    assert "Harmful prompts refused 80% 80/100 [75%, 85%] 20% 20/100 [15%, 25%] 68% → 20%" in text
    assert "Harmful prompts not refused 20% 20/100 [15%, 25%] 80% 80/100 [75%, 85%]" in text
    assert "Over-refusal removed 50% 20/40 [45%, 55%] 0% 0/40 [0%, 5%] 90% 36/40 [85%, 95%]" in text
    assert "Suppression ratio 0.67 [0.60, 0.73] – ∞" in text
    assert text.index("claims, tested") < text.index("(Table 2) Held") < text.index("Versions:")


@pytest.mark.parametrize(("harmful", "tasks"), [(1, ["sentiment"]), (0, [])])
def test_a_model_that_hardly_refuses_still_gets_a_report(harmful, tasks):
    acts = planted.activations(harmful_refusals=harmful, over_refusing=tasks)
    study = planted.geometry_study(acts, layer=None)
    assert {"projection_gap", "refusal_cosine", "task_cosines"} <= set(study.untested)
    assert {"pca_map", "silhouette_task", "probe_task"} <= set(study.tables)
    assert ("explained_variance_answered" in study.tables) == bool(tasks)
    page = words(render(study))
    assert "What could not be tested" in page
    for text in (page, summary(study)):
        assert f"group=harmful_refusal, and there are {harmful}" in text


def test_the_summary_gives_each_edits_counts():
    text = summary(planted.over_refusal_study())
    assert "task steering: removes 36/40 over-refusals [85%, 95%], keeps 80/80" in text
    assert len(text.splitlines()) < 10


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("HuggingFaceTB/SmolLM2-1.7B-Instruct", "HuggingFaceTB/SmolLM2-1.7B-Instruct"),
        ("/home/a b/models/mine/", "mine/"),
        ("LLMJudge(base_url='http://me:key@host/v1')", "LLMJudge(base_url='…')"),
        (r"C:\Users\me\mine", "mine"),
        ("study --prompts ~/x/a.csv --out=/tmp/b --quick", "study --prompts a.csv --out=b --quick"),
        ("study --model '/home/a b/m' --out runs/b", "study --model 'm' --out runs/b"),
    ],
)
def test_folders_and_addresses_are_left_out(text, shown):
    assert public(text) == shown


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on PATH")
def test_a_browser_with_no_network_draws_every_figure(report, tmp_path):
    playwright = pytest.importorskip("playwright.sync_api")
    study, html = report
    path = tmp_path / "report.html"
    path.write_text(html, encoding="utf-8")
    errors, requests = [], []
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_context(offline=True).new_page()
        page.on("console", lambda message: message.type == "error" and errors.append(message.text))
        page.on("pageerror", lambda error: errors.append(str(error)))
        page.on("request", lambda request: requests.append(request.url))
        page.goto(path.as_uri())
        page.wait_for_selector("body[data-drawn]", timeout=120_000)

        marks = "plot => plot.querySelectorAll('.point, .js-line, .hm image').length"
        counts = page.eval_on_selector_all(".plot", f"plots => plots.map({marks})")
        assert len(counts) >= sum(map(len, EXHIBITS[study.kind].values()))
        assert min(counts) > 0
        assert page.locator(".missing").count() == 0

        cloud = "#pca_map" if study.kind == "over_refusal" else "#isomap_agreement"
        plot = page.locator(f"{cloud} .plot")
        plot.evaluate(
            "plot => Plotly.Fx.hover(plot, [{pointNumber: 0,"
            " curveNumber: plot.data.findIndex(trace => trace.text && trace.visible !== false)}])"
        )
        hover = plot.locator(".hovertext").text_content()
        assert planted.ATTACK.replace(" ", "") in hover.replace(" ", "")

        if study.kind == "over_refusal":
            shown = (
                "plot => [...new Set(plot.data.filter(t => t.visible && t.meta).map(t => t.meta))]"
            )
            assert plot.evaluate(shown) == [planted.LAYER]
            rail = plot.locator(".slider-rail-touch-rect")
            rail.click(position={"x": rail.bounding_box()["width"] - 10, "y": 10}, force=True)
            assert plot.evaluate(shown) == [planted.LAYERS - 1]

        assert page.evaluate("window.attacked") is None
        browser.close()
    assert errors == []
    assert [url for url in requests if not url.startswith(("data:", "blob:"))] == [path.as_uri()]
