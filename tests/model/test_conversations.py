"""Continuations, prefilled replies, and the activations of generated tokens."""

import naive
import pandas as pd
import pytest
import tiny
import torch
import transformers
from tiny import PROMPTS
from tokenizers import Tokenizer, models, pre_tokenizers

import refusal_subspace as rs

ASKED = [{"role": "user", "content": "Name a bird."}]


def test_a_last_assistant_message_is_continued():
    model, hf = tiny.shared()
    begun, empty = ([*ASKED, {"role": "assistant", "content": text}] for text in ("Sure, a", ""))
    ids = naive.ids(model.tokenizer, "Name a bird.")
    longer = ids + model.tokenizer.encode("Sure, a", add_special_tokens=False)
    assert [row.tolist() for row in model.encode([ASKED, begun, empty])] == [ids, longer, ids]
    again = model.tokenizer.apply_chat_template(begun, add_generation_prompt=True)["input_ids"]
    assert model.encode([[*begun, empty[-1]]])[0].tolist() == again
    assert model.generate([begun], None, 5) == [naive.generate(hf, model.tokenizer, longer, 5)]
    whole, first = model.score([ASKED], ["Sure, a crow", "Sure, a"])["logprob"]
    assert model.score([begun], " crow")["logprob"].item() == pytest.approx(whole - first, abs=1e-3)


def test_a_tool_call_needs_no_content():
    model, call = tiny.shared_model(), {"type": "function", "function": {"name": "weather"}}
    chat = [
        *ASKED,
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "content": "rain"},
    ]
    expected = model.tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    assert model.encode([chat])[0].tolist() == expected


def test_score_lines_up_with_its_input_and_keeps_text_as_text():
    model = tiny.shared_model()
    table = pd.DataFrame({"prompt": PROMPTS[:2]}, index=[7, 3])
    scores = model.score(table, "<|im_end|>")
    assert (scores.index.tolist(), scores["tokens"].tolist()) == ([7, 3], [10, 10])
    first = model.logprobs(PROMPTS[0])[0, model.tokenizer.convert_tokens_to_ids("a")]
    assert model.score(PROMPTS[0], "a")["logprob"].item() == pytest.approx(float(first), abs=1e-4)
    assert model.score(PROMPTS[0], "").values.tolist() == [[0, 0]]
    assert model.score([], []).columns.tolist() == ["logprob", "tokens"]


def test_a_continuation_gets_no_space_that_the_tokenizer_would_put_first():
    core = Tokenizer(
        models.BPE(
            {t: i for i, t in enumerate(["▁", "a", "b", "▁a", "▁b"])}, [("▁", "a"), ("▁", "b")]
        )
    )
    core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core)
    model = rs.wrap(tiny.shared_model().hf, tokenizer, raw=True)
    expected = model.logprobs("aa")[0, [2, 4]].tolist()
    assert model.score("aa", ["b", " b"])["logprob"].tolist() == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: m.score(PROMPTS[:3], ["a", "b"]), "3 prompts and 2 continuations"),
        (lambda m: m.score("Hi", ["a", None]), "row 1"),
        (lambda m: m.score("Hi", "x" * 2000), "longer than"),
        (lambda m: m.score("Hi", "x" * 50_000_000), "longer than"),
        (lambda m: m.capture("Hi", positions="replies"), "Did you mean 'reply'"),
        (lambda m: m.capture("Hi", positions="reply", max_new_tokens=0), "needs a reply"),
    ],
)
def test_mistakes_name_their_cause(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(tiny.shared_model())


def test_a_reply_has_one_row_for_each_token_however_soon_it_ends(tmp_path):
    model, hf = tiny.build()
    first = int(naive.forward(hf, naive.ids(model.tokenizer, "Hi"))[0].argmax())
    model.hf.generation_config.eos_token_id = [
        first,
        *model.tokenizer.convert_tokens_to_ids(["đ", "3"]),
    ]
    table = pd.DataFrame({"prompt": PROMPTS, "id": range(6)})
    acts, replies = model.capture(table, positions="reply"), model.generate(table)
    assert len(set(map(len, replies))) > 2
    assert "" in replies
    for number, reply in enumerate(replies):
        rows = acts.where(id=number).rows
        assert ("".join(rows["token"]), rows["position"].tolist()) == (reply, [*range(len(reply))])
    for _ in range(2):
        saved = model.capture(table, positions="reply", out=tmp_path)
        assert torch.equal(saved.values, acts.values)
        assert saved.rows["token"].tolist() == acts.rows["token"].tolist()
    assert len(model.capture("Hi", positions="reply")) == 0


def test_concat_equals_one_capture_and_refuses_what_does_not_fit():
    model = tiny.shared_model()
    a, b = model.capture(PROMPTS[:2], layers=[1, 3]), model.capture(PROMPTS[2:], layers=[3, 1])
    joined, whole = rs.Activations.concat([a, b]), model.capture(PROMPTS, layers=[1, 3])
    torch.testing.assert_close(joined.values, whole.values, atol=1e-4, rtol=1e-4)
    assert (joined.rows["prompt"].tolist(), joined.origin) == (PROMPTS, model.origin)
    for other, message in (
        (model.capture("Hi"), "different layers"),
        (model.capture("Hi", "mlp_out", layers=[1, 3]), "different sites"),
        (tiny.build(seed=1)[0].capture("Hi", layers=[1, 3]), "different models"),
    ):
        with pytest.raises(ValueError, match=message):
            rs.Activations.concat([a, other])
