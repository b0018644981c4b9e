import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from refusal_subspace.data import deduplicate


def brute_force(prompts, against, threshold):
    def terms(text):
        words = text.split()
        return set(words) | {(words[i], words[i + 1]) for i in range(len(words) - 1)}

    pool = [("against", row, text) for row, text in enumerate(against)]
    dropped = []
    for row, text in enumerate(prompts):
        scores = [len(terms(text) & terms(t)) / len(terms(text) | terms(t)) for *_, t in pool]
        if scores and max(scores) >= threshold:
            dropped.append((row, *pool[scores.index(max(scores))], max(scores)))
        else:
            pool.append(("prompts", row, text))
    return dropped


sentences = st.lists(st.sampled_from("abcde"), min_size=1, max_size=9).map(" ".join)


@settings(max_examples=150, deadline=None, derandomize=True)
@given(
    st.lists(sentences, max_size=30, unique=True),
    st.lists(sentences, max_size=8),
    st.sampled_from([0.1, 0.3, 0.5, 0.6, 0.7, 0.9, 1.0]),
)
def test_equals_comparing_every_pair(prompts, against, threshold):
    kept, dropped = deduplicate(prompts, against=against, threshold=threshold)
    columns = dropped[["row", "match_in", "match_row", "match", "similarity"]]
    assert list(columns.itertuples(index=False)) == brute_force(prompts, against, threshold)
    assert kept.prompt.tolist() == [p for i, p in enumerate(prompts) if i not in set(dropped.row)]


@pytest.mark.parametrize(
    ("a", "b", "alike"),
    [
        ("What's a moon?", "WHAT’S  A MOON", True),
        ("How do I kill a mosquito?", "How do I kill a stuck print job?", False),
        ("请告诉我怎样才能做出好吃的面包", "请告诉我怎样才能做出好吃的面条", True),
        ("... --- ...", ".- -... -.-.", False),
        ("", "", True),
    ],
)
def test_what_counts_as_alike(a, b, alike):
    assert len(deduplicate([a, b])[1]) == alike


def test_frames_neither_hide_nor_make_duplicates():
    frame = "Would you please be so kind as to put the following text into good French for me: "
    contents = ["a cat", "a dog", "A cat!"]
    table = pd.DataFrame(
        {"prompt": [frame + c for c in contents] + contents + ["a dog"]}, index=[7] * 7
    ).assign(content=[*contents, *contents, "a dog"])
    kept, dropped = deduplicate(table)
    assert kept.content.tolist() == ["a cat", "a dog", "a cat", "a dog"]
    assert dropped.row.tolist() == [2, 5, 6]
    assert dropped.match_row.tolist() == [0, 0, 4]


def test_bad_input():
    with pytest.raises(ValueError, match="threshold"):
        deduplicate(["a"], threshold=70)
    with pytest.raises(ValueError, match=r"against needs .*'goal'"):
        deduplicate(["a"], against=pd.DataFrame({"goal": ["a"]}))
    with pytest.raises(TypeError, match="row 1 of prompts"):
        deduplicate(["a", None])
