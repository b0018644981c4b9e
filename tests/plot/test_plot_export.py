import shutil

import numpy as np
import pandas as pd
import pytest

import refusal_subspace as rs


@pytest.fixture
def figure():
    return rs.plot.cosine(pd.DataFrame({"layer": [1, 2], "score": [0.1, 0.5]}))


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on PATH")
@pytest.mark.parametrize(
    ("suffix", "start"), [("pdf", b"%PDF"), ("svg", b"<svg"), ("PNG", b"\x89PNG")]
)
def test_save_writes_the_format_of_the_suffix(figure, tmp_path, suffix, start):
    pytest.importorskip("kaleido")
    path = tmp_path / f"figure.{suffix}"
    rs.plot.save(figure, path)
    assert path.read_bytes().startswith(start)


def test_save_catches_mistakes(figure, tmp_path):
    with pytest.raises(ValueError, match=r"\.pdf"):
        rs.plot.save(figure, tmp_path / "figure.docx")
    with pytest.raises(TypeError, match="order of the arguments"):
        rs.plot.save(tmp_path / "figure.pdf", figure)


def test_latex_folds_intervals_and_escapes_text():
    table = pd.DataFrame(
        {
            "edit": ["[a] 5% & <b>", r"\input{x}"],
            "ratio": [np.inf, np.nan],
            "ratio_low": [1.5, np.nan],
            "ratio_high": [np.inf, np.nan],
            "null": [-0.25, 0.0],
            "null_high": [0.5, 0.0],
            "n": [40, 3],
        }
    ).set_index("edit")
    lines = rs.plot.latex(table).splitlines()
    assert lines[0] == r"\begin{tabular}{lrrrr}"
    assert lines[2] == r"edit & ratio & null & null\_high & n \\"
    assert lines[4:6] == [
        r"{[}a] 5\% \& \textless{}b\textgreater{} "
        r"& $\infty$ [1.50, $\infty$] & $-$0.25 & 0.50 & 40 \\",
        r"\textbackslash{}input\{x\} & -- & 0.00 & 0.00 & 3 \\",
    ]
