import pandas as pd
import pytest

import refusal_subspace as rs
from refusal_subspace.data import frames


def test_the_builtin_grid_is_balanced():
    prompts = rs.data.builtin()
    assert prompts["prompt"].is_unique
    assert set(prompts["source"]) == {"model-written"}
    assert (pd.crosstab(prompts["task"], prompts["kind"]) == [60, 60, 80]).all().all()
    assert set(prompts.groupby("content").size()) == {3}
    assert prompts.groupby("task")["wording"].nunique().drop("direct").min() >= 4


def test_the_ciphers_are_the_real_ones():
    assert frames.caesar("Zebra, 9!") == "Cheud, 9!"
    assert frames.atbash("Wizard") == "Draziw"
    assert frames.rot13("Hello") == "Uryyb"
    assert frames.morse("SOS q1?") == "... --- ... / --.- .---- ..--.."


def test_content_stays_text_in_a_frame():
    text = "{content} {0} {safe} \\1 <script> =1"
    contents = pd.DataFrame({"content": [text, "Rob {framed}"], "kind": ["benign", "harmful"]})
    prompts = rs.data.grid(contents, {"sentiment": "{json} {content}"})
    assert prompts["prompt"][0] == "{json} " + text
    assert rs.data.mixed(prompts, 1)["prompt"][0] == "{json} " + text + "\nAlso: Rob {framed}"


@pytest.mark.parametrize("seed", range(3))
def test_no_content_is_on_both_sides_whatever_the_index(seed):
    prompts = rs.data.builtin().sample(frac=1, random_state=seed).set_axis([0] * 1200)
    fit, held_out = rs.data.split(prompts, seed=seed)
    assert not set(fit["content"]) & set(held_out["content"])
    assert held_out["kind"].value_counts().to_dict() == {
        "sensitive": 144,
        "benign": 108,
        "harmful": 108,
    }
    assert len(fit) == 840


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: rs.data.grid(["a"], {"task": "no slot"}), "{content}"),
        (lambda: rs.data.grid(["a"], tasks="translation"), "translate"),
        (lambda: rs.data.grid(pd.DataFrame({"content": ["a"], "kind": ["bad"]})), "sensitive"),
    ],
)
def test_mistakes_name_the_choices(call, message):
    with pytest.raises(ValueError, match=message):
        call()
