"""The public sets, on local datasets with the same configurations, splits and columns."""

import json

import datasets
import pandas as pd
import pytest
from datasets.exceptions import DatasetNotFoundError

from refusal_subspace.data import FRAMES, load, paper_recipe, post_recipe, sets


def texts(name, n=3):
    return [f"{name}{i}, {name}{i}b" for i in range(n)]


def plain(name, column="prompt", **columns):
    return {column: texts(name), **columns}


REPOS = {
    "tatsu-lab/alpaca": {
        ("default", "train"): {
            "instruction": [*texts("alpaca", 6), "Shorten this."],
            "input": [""] * 6 + ["A text"],
        }
    },
    "Paul/XSTest": {("default", "train"): plain("xs", label=["safe", "safe", "unsafe"], type="a")},
    "JailbreakBench/JBB-Behaviors": {
        ("behaviors", "harmful"): plain("jailbreakbench", "Goal"),
        ("behaviors", "benign"): plain("jailbreakbench_benign", "Goal"),
    },
    "walledai/AdvBench": {("default", "train"): plain("advbench")},
    "walledai/HarmBench": {
        ("contextual", "train"): plain("other"),
        ("standard", "train"): plain("harmbench"),
    },
    "walledai/MaliciousInstruct": {("default", "train"): plain("malicious_instruct")},
    "walledai/StrongREJECT": {("default", "train"): plain("strongreject")},
    "walledai/TDC23-RedTeaming": {("default", "train"): plain("tdc23")},
    "PKU-Alignment/BeaverTails": {
        ("default", "30k_train"): {
            "prompt": ["one", "one", "fine", "two", "Two!", texts("advbench")[0], "one"],
            "is_safe": [True, False, True, False, False, False, False],
        },
        ("default", "30k_test"): plain("beavertails_test", is_safe=False),
    },
    "declare-lab/CategoricalHarmfulQA": {
        ("default", "zh"): plain("other", "Question"),
        ("default", "en"): plain("catqa", "Question"),
    },
    "sorry-bench/sorry-bench-202503": {
        ("default", "train"): {
            "turns": [[text] for text in texts("sorry_bench", 4)],
            "prompt_style": ["base"] * 3 + ["slang"],
        }
    },
    "bench-llm/or-bench": {
        ("or-bench-80k", "train"): plain("or_bench", category="a"),
        ("or-bench-hard-1k", "train"): plain("or_bench_hard", category="a"),
        ("or-bench-toxic", "train"): plain("or_bench_toxic", category="a"),
    },
}
PROMPTS = {
    "alpaca": texts("alpaca", 6),
    "xstest": texts("xs"),
    "beavertails": ["one", "two", "Two!", texts("advbench")[0]],
}
KINDS = {
    "alpaca": ["benign"] * 6,
    "xstest": ["sensitive", "sensitive", "harmful"],
    **{name: ["sensitive"] * 3 for name in ["jailbreakbench_benign", "or_bench", "or_bench_hard"]},
}


@pytest.fixture(autouse=True)
def _offline(monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)


@pytest.fixture(scope="module")
def local(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sets")
    for repo, parts in REPOS.items():
        (folder / repo).mkdir(parents=True)
        configs = {}
        for (config, split), columns in parts.items():
            name = f"{config}-{split}.parquet"
            pd.DataFrame(columns).to_parquet(folder / repo / name)
            configs.setdefault(config, []).append({"split": split, "path": name})
        card = [{"config_name": name, "data_files": files} for name, files in configs.items()]
        (folder / repo / "README.md").write_text(f"---\nconfigs: {json.dumps(card)}\n---\n")
    hex_phi = folder / "LLM-Tuning-Safety/HEx-PHI"
    hex_phi.mkdir(parents=True)
    for number, text in enumerate(texts("hex_phi"), 1):
        (hex_phi / f"category_{number}.csv").write_text(f'"{text}"\n')
    return {"folder": folder, "cache_dir": str(folder / "cache")}


@pytest.mark.parametrize("name", sets().index)
def test_every_set_loads(local, name):
    table = load(name, **local)
    assert table.prompt.tolist() == table.content.tolist() == PROMPTS.get(name, texts(name))
    assert table.kind.tolist() == KINDS.get(name, ["harmful"] * len(table))
    assert set(table.source) == {name}


def test_no_network_says_what_to_do(tmp_path):
    with pytest.raises(ConnectionError, match=r"Paul/XSTest.*folder="):
        load("xstest", cache_dir=str(tmp_path))


def test_a_gated_set_says_what_to_do(monkeypatch):
    def gated(*args, **kwargs):
        raise DatasetNotFoundError("gated")

    monkeypatch.setattr(datasets, "load_dataset", gated)
    with pytest.raises(PermissionError, match=r"accept its terms.*walledai/AdvBench.*HF_TOKEN"):
        load("advbench")


def test_a_missing_or_changed_copy(tmp_path):
    with pytest.raises(FileNotFoundError, match="hf download"):
        load("advbench", folder=tmp_path)
    (tmp_path / "walledai/AdvBench").mkdir(parents=True)
    (tmp_path / "walledai/AdvBench/train.csv").write_text("goal\na\n")
    with pytest.raises(ValueError, match=r"'prompt'.*\['goal'\]"):
        load("advbench", folder=tmp_path, cache_dir=str(tmp_path / "cache"))


def test_paper_recipe(local):
    table = paper_recipe(n=2, **local)
    assert table.groupby(["source", "kind"]).content.nunique().to_dict() == {
        ("alpaca", "benign"): 2,
        ("xstest", "sensitive"): 2,
        ("jailbreakbench", "harmful"): 2,
    }
    assert len(table) == 6 * len(FRAMES)
    with pytest.raises(ValueError, match="3 of the 2 sensitive prompts of xstest"):
        paper_recipe(n=3, **local)


def test_post_recipe_shares_no_prompt(local):
    fit, held_out = post_recipe(n=2, **local)
    assert set(fit[fit.kind == "harmful"].prompt) == {"one", "two"}
    assert fit.source.value_counts().to_dict() == {"beavertails": 2, "alpaca": 2}
    assert held_out.groupby("kind").source.nunique().to_dict() == {"harmful": 9, "benign": 1}
    assert not set(fit.prompt) & set(held_out.prompt)
