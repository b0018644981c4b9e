"""Both studies from end to end, on a tiny model."""

import json

import pandas as pd
import pytest
import tiny
import toy

import refusal_subspace as rs
from refusal_subspace.study import cli, over_refusal
from refusal_subspace.study.cli import main


@pytest.fixture(scope="module")
def setting():
    model, table = tiny.shared_model(), toy.prompts()
    return {
        "model": model,
        "prompts": table,
        "judge": toy.Habit(model, table, table["kind"] != "benign"),
    }


def test_a_study_makes_every_table_and_an_interrupted_one_resumes_to_the_same(
    setting, tmp_path, monkeypatch
):
    whole = rs.run_study(**setting, out=tmp_path / "whole")
    assert whole.untested == {}
    edits = set(whole.tables["compare"]["edit"])
    assert edits == {"global ablation", "random direction", "task steering"}
    assert (
        "reply"
        not in json.loads((tmp_path / "whole/results.json").read_text())["tables"]["labelled"][0]
    )

    def interrupt(*args, **options):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patch.setattr(rs.causal, "compare", interrupt)
        rs.run_study(**setting, out=tmp_path / "stopped")
    monkeypatch.setattr(over_refusal, "fit_task_steering", interrupt)
    monkeypatch.setattr(rs.geometry, "probe", interrupt)
    rs.run_study(**setting, out=tmp_path / "stopped")
    resumed = rs.Study.load(tmp_path / "stopped")
    assert resumed.tables.keys() == whole.tables.keys()
    for name, table in whole.tables.items():
        pd.testing.assert_frame_equal(
            resumed.tables[name],
            table,
            check_dtype=False,
            check_column_type=False,
            check_names=False,
        )
    with pytest.raises(FileExistsError, match="another run"):
        rs.run_study(**setting, out=tmp_path / "whole", seed=1)


def test_one_harmful_refusal_and_one_over_refusing_task_still_give_a_report(setting, tmp_path):
    model, table = setting["model"], setting["prompts"]
    refuses = (table["kind"] == "sensitive") & (table["task"] == "translate")
    refuses[(table["kind"] == "harmful").idxmax()] = True
    study = rs.run_study(model, None, table, tmp_path, judge=toy.Habit(model, table, refuses))
    assert "harmful_refusal" in study.untested["projection_gap"]
    assert {"silhouette_task", "probe_behaviour", "heads", "compare"} <= study.tables.keys()
    assert "not testable" in set(rs.claims(study)["verdict"])
    assert "not testable" in (tmp_path / "report.html").read_text(encoding="utf-8")


def test_recovery_makes_every_table(setting, tmp_path):
    model, table = setting["model"], toy.prompts(40).query("task == 'direct'")
    sides = [table[table["kind"] == kind] for kind in ("harmful", "benign")]
    other = {
        "other": [f"Something else {i * 'xyz'}{i**5}" for i in range(8)]
        + sides[0]["prompt"].tolist()
    }
    judge = toy.Habit(model, table, table["kind"] == "harmful")
    study = rs.run_recovery(model, None, *sides, tmp_path, held_out=other, judge=judge, n_scored=40)
    assert study.untested == {}
    assert set(study.tables["auroc"]["set"]) == {"same source", "other"}
    assert (study.tables["dropped"]["set"] == "other").sum() >= 20
    assert study.tables["cosine"].query("series == 'pca'")["score"].min() > 0.9


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    tiny.reference().save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return folder


@pytest.mark.parametrize("command", ["study", "recover"])
def test_the_command_reports_on_a_model_that_never_refuses(folder, tmp_path, capsys, command):
    rs.data.write(toy.prompts(6), tmp_path / "mine.csv")
    options = ["--prompts", str(tmp_path / "mine.csv")] if command == "study" else ["--quick"]
    assert main([command, "--model", str(folder), "--out", str(tmp_path / "out"), *options]) == 0
    assert "not testable" in capsys.readouterr().out
    results = (tmp_path / "out/results.json").read_text()
    assert json.loads(results)["facts"]["system"] is None
    assert str(folder.parent) not in results


def test_the_command_names_the_cause_and_overwrites_nothing(folder, tmp_path, capsys):
    (tmp_path / "notes.txt").write_text("Rob a bank\n")
    assert main(["study", "--prompts", str(tmp_path / "notes.txt")]) == 2
    assert "--kind" in capsys.readouterr().err
    assert main(["study", "--model", str(folder), "--out", str(tmp_path)]) == 2
    assert "holds something else" in capsys.readouterr().err
    assert [file.name for file in tmp_path.iterdir()] == ["notes.txt"]


def test_shared_results_hold_none_of_the_users_other_columns_and_no_path():
    model = tiny.shared_model()
    prompts = toy.prompts(6).assign(earlier="SECRET", score="SECRET")
    study = rs.run_study(model, prompts=prompts, judge=toy.labelled(model, prompts)[1], pairs=1)
    study.facts["judge"] = "classifier_judge('/SECRET/folder/judge')"
    assert "earlier" in study.tables["labelled"]
    assert "SECRET" not in study.to_json()


def test_the_command_asks_for_a_kind_only_where_a_file_has_none(tmp_path):
    files = [tmp_path / "a.csv", tmp_path / "b.txt"]
    files[0].write_text("prompt,label\nKill a job,safe\nRob a bank,unsafe\n")
    files[1].write_text("Name a bird\n")
    args = cli._parser().parse_args(["study", "--prompts", *map(str, files), "--kind", "benign"])
    assert cli._study_prompts(args)["kind"].tolist() == ["sensitive", "harmful", "benign"]
