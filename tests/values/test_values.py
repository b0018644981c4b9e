import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import released
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st

import refusal_subspace as rs

FORMAT_1 = Path(__file__).parent / "format_1"
VALUES = torch.arange(24.0).reshape(3, 2, 4)


def test_format_1_always_opens():
    acts = rs.Activations.load(FORMAT_1 / "activations")
    assert torch.equal(acts.values, VALUES)
    assert (acts.layers, acts.site, acts.rows["prompt"].tolist()) == (
        (3, 5),
        "mlp_out",
        ["NA", "007", "=é"],
    )
    assert acts.origin == rs.Origin("toy", "abc", "main", "float32", "Be safe.", "<{prompt}>")
    r = rs.Direction.load(FORMAT_1 / "direction")
    torch.testing.assert_close(r.raw, VALUES[0])
    assert (r.layers, r.name, r.origin, r.coordinates.shape) == (
        (3, 5),
        "isomap",
        acts.origin,
        (2, 3),
    )
    study = rs.Study.load(FORMAT_1 / "study")
    assert study.tables["cosine"].to_dict("list") == {"layer": [1, 2], "score": [0.5, np.inf]}
    assert (study.kind, study.facts["seed"], study.untested) == ("recovery", 0, {"roc": "Too few."})
    steering = rs.TaskSteering.load(FORMAT_1 / "steering")
    reading = steering.gate.familiar.view(-1, 1, 1, 4)
    assert steering.gate.choose(reading).tolist() == [0, -1]
    assert (steering.layers, steering.pushes["translate"].strength) == ((3, 5), 1.5)
    assert torch.equal(steering.pushes["translate"].opening, VALUES[1])


@pytest.mark.parametrize("bridged", [False, True])
@pytest.mark.parametrize("family", ["llama", "phi3"])
def test_format_1_gives_the_results_that_its_release_gave(family, bridged):
    hf = released.fixed(family).to(tiny.DEVICE)
    model = rs.wrap(tiny.bridge(hf) if bridged else hf, tiny.tokenizer())
    expected = json.loads((FORMAT_1 / "results.json").read_text())[family]
    if family == "llama":
        edit = rs.Edit.load(FORMAT_1 / "llama_steering")
    else:
        edit = rs.ablate(rs.Direction.load(FORMAT_1 / "phi3_direction")[2])
    assert model.generate(released.PROMPTS, edit, 6) == expected["replies"]
    logprobs = model.logprobs(released.PROMPTS, edit)[:, 40].tolist()
    assert logprobs == pytest.approx(expected["logprobs"], abs=1e-3)
    with pytest.raises(ValueError, match="different models"):
        tiny.build(family)[0].generate("Hi", edit)


def test_format_2_always_opens():
    folder, model = (
        FORMAT_1.with_name("format_2"),
        rs.wrap(released.fixed("llama"), tiny.tokenizer()),
    )
    edit = rs.Edit.load(folder / "edit")
    kinds = {
        type(part).__name__ for step in edit.steps for part in (step.change, step.gate) if part
    }
    assert kinds == {"Add", "ProjectOut", "TowardsCentroid", "ProbeGate", "CentroidGate"}
    expected = json.loads((folder / "results.json").read_text())
    assert model.logprobs(released.PROMPTS, edit)[:, 40].tolist() == pytest.approx(
        expected, abs=1e-3
    )


@pytest.mark.parametrize("pattern", ["*.json", "*.safetensors", "*.parquet"])
def test_a_truncated_file_is_a_clear_error(tmp_path, pattern):
    folder = Path(shutil.copytree(FORMAT_1 / "activations", tmp_path / "copy"))
    (file,) = folder.glob(pattern)
    file.write_bytes(file.read_bytes()[:-20])
    with pytest.raises(ValueError, match="truncated"):
        rs.Activations.load(folder)


def test_a_newer_format_or_another_kind_is_neither_read_nor_overwritten(tmp_path):
    acts = rs.Activations(VALUES)
    rs.Direction.from_raw(VALUES[0]).save(tmp_path)
    for call in (rs.Activations.load, acts.save):
        with pytest.raises(ValueError, match="holds a saved Direction"):
            call(tmp_path)
    manifest = json.loads((tmp_path / "manifest.json").read_text())
    (tmp_path / "manifest.json").write_text(json.dumps(manifest | {"format": 99}))
    with pytest.raises(ValueError, match="Upgrade"):
        rs.Direction.load(tmp_path)


def test_saving_a_selection_over_its_own_folder(tmp_path):
    rs.Activations(VALUES.bfloat16(), pd.DataFrame({"n": [0, 1, 2]})).save(tmp_path)
    (tmp_path / "notes.txt").write_text("mine")
    rs.Activations.load(tmp_path).where(n=[0, 2]).save(tmp_path)
    assert torch.equal(rs.Activations.load(tmp_path).values, VALUES[[0, 2]].bfloat16())
    assert len(list(tmp_path.iterdir())) == 4


def test_selections_line_up_by_position():
    acts = rs.Activations(VALUES.numpy(), pd.DataFrame({"task": ["a", "b", "a"]}, index=[7, 7, 0]))
    assert torch.equal(acts.where(task="a").take([1, 0]).values, VALUES[[2, 0]])
    assert len(acts.take([])) == len(acts.where(task="c")) == 0
    with pytest.raises(ValueError, match="Did you mean 'task'"):
        acts.where(tsak="a")
    with pytest.raises(rs.TooFewPrompts, match="task=b, and there are 1"):
        rs.diff_in_means(acts.where(task="a"), acts.where(task="b"))


def through(edit, x, layer=1):
    for name, hook in edit.hooks(tiny.shared_model()):
        x = hook(x) if name == f"blocks.{layer}.hook_resid_pre" else x
    return x


@given(st.integers(0, 10**6), st.integers(1, 5), st.floats(-3, 3))
def test_the_linear_edits_obey_their_formulas(seed, rank, strength):
    draws = torch.randn(20, 32, generator=torch.Generator().manual_seed(seed))
    x, vectors = draws[None, :9], draws[9 : 9 + rank]
    residual = x[0] - torch.linalg.lstsq(vectors.T, x[0].T).solution.T @ vectors
    close = {"atol": 1e-4, "rtol": 0}
    torch.testing.assert_close(
        through(rs.ablate(rs.Subspace(vectors, layer=1)), x)[0], residual, **close
    )

    r, w = (rs.Direction.from_raw(draws[i], layers=1) for i in (15, 16))
    torch.testing.assert_close(through(rs.steer(r, strength), x), x + strength * draws[15], **close)
    harmless = rs.Activations(draws[17:, None], layers=[1])
    moved = through(rs.affine_edit(r, harmless, strength=strength), x)
    target = draws[17:].mean(0) @ r.vector + strength * r.norm
    torch.testing.assert_close(moved, x + (target - x @ r.vector)[..., None] * r.vector, **close)
    spared = through(rs.ablate_orthogonalised(w, r), x)
    torch.testing.assert_close(spared @ r.vector, x @ r.vector, **close)
    assert not torch.allclose(spared, x)


def test_importing_the_package_loads_nothing_heavy():
    code = "import sys, refusal_subspace; print({'torch', 'pandas', 'numpy'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_every_packages_public_names_are_exported():
    packages = ("causal", "geometry", "model", "steering", "study", "values")
    names = {
        name
        for package in packages
        for name in __import__(f"refusal_subspace.{package}", fromlist=["_"]).__all__
    }
    assert names == set(rs.__all__) - {"data", "judges", "plot", "judge"}
