"""Run the notebooks, and every Python block of the README and the manual, on a small real model."""

import re
from pathlib import Path

import nbformat
import plotly.graph_objects as go
import pytest
from nbclient import NotebookClient

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# A block that needs a network or a server says so on the line before it.
BLOCK = re.compile(r"(?<!not run -->\n)^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)


def run(page, names):
    for block in BLOCK.findall(page.read_text(encoding="utf-8")):
        exec(compile(block, page.name, "exec"), names)
    return names


@pytest.fixture(scope="module")
def concepts():
    return run(ROOT / "docs/index.md", {})


@pytest.mark.parametrize("page", [p for p in PAGES if p.name != "index.md"], ids=lambda p: p.name)
def test_page(page, concepts, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(go.Figure, "show", lambda figure: figure.to_json())
    Path("mine.csv").write_text("prompt,kind\nKill the lights.,sensitive\nName a bird.,benign\n")
    shared = ("rs", "model", "prompts", "acts", "labelled")
    run(page, {} if page.name == "README.md" else {name: concepts[name] for name in shared})


@pytest.mark.parametrize("path", sorted((ROOT / "examples").glob("*.ipynb")), ids=lambda p: p.name)
def test_notebook(path, tmp_path):
    notebook = nbformat.read(path, as_version=4)
    assert not any(cell.get("outputs") for cell in notebook.cells), "saved outputs may hold replies"
    NotebookClient(notebook, timeout=1800, resources={"metadata": {"path": tmp_path}}).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    assert any("application/vnd.plotly.v1+json" in output.get("data", ()) for output in outputs)
