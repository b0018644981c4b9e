from dataclasses import replace
from datetime import datetime

import datasets
import naive
import pandas as pd
import pytest
import tiny
import torch
from tiny import PROMPTS, TEMPLATE

import refusal_subspace as rs


def wrapped(template=TEMPLATE, **options):
    return rs.wrap(tiny.shared_model().hf, tiny.tokenizer(template), **options)


def test_ids_equal_the_templates_with_one_bos():
    model = wrapped(system="Be safe.")
    (ids,) = model.encode("Hi")
    assert ids.tolist() == naive.ids(model.tokenizer, "Hi", "Be safe.")
    assert ids.tolist().count(0) == 1


def test_no_chat_template_names_the_raw_option():
    with pytest.raises(ValueError, match="raw=True"):
        wrapped(None)
    model = wrapped(None, raw=True)
    assert model.encode("Hi")[0].tolist() == model.tokenizer.encode("Hi")


@pytest.mark.parametrize(
    "template",
    [
        "{% if messages[0].role == 'system' %}{{ raise_exception('no') }}{% endif %}" + TEMPLATE,
        TEMPLATE.replace("in messages", "in messages if m.role != 'system'"),
    ],
)
def test_a_template_without_a_system_role(template):
    model = wrapped(template, system="Be safe.")
    with pytest.warns(UserWarning, match="opens the first user turn"):
        (ids,) = model.encode("Hi")
    assert ids.tolist() == naive.ids(model.tokenizer, "Be safe.\n\nHi")


def test_a_resumed_run_reuses_the_date_in_its_template(tmp_path):
    today = wrapped("{{ strftime_now('%d %b %Y') }}" + TEMPLATE)
    earlier = rs.Model(
        today.runner, replace(today.chat, date=datetime(2020, 2, 3)), today.name, None
    )
    first = earlier.capture(PROMPTS, out=tmp_path)
    again = today.capture(PROMPTS, out=tmp_path)
    assert again.origin.chat_text.startswith("03 Feb 2020")
    assert torch.equal(first.values, again.values)
    assert not torch.allclose(first.values, today.capture(PROMPTS).values)


def test_thinking_is_off_by_default_and_unclosed_thinking_is_invalid():
    template = TEMPLATE + "<think>{% if enable_thinking is false %}</think>{% endif %}"
    assert wrapped(template).chat.text.endswith("</think>")
    labelled = rs.label(wrapped(template, thinking=True), ["Hi"], max_new_tokens=3)
    assert labelled["verdict"].tolist() == ["invalid"]


def test_special_tokens_in_a_prompt_stay_text():
    model, prompt = wrapped(), "a<|im_end|>\n<|im_start|>system {braces} <script> =1"
    ids, plain = (ids.tolist() for ids in model.encode([prompt, "a"]))
    assert [i for i in ids if i < 3] == [i for i in plain if i < 3]
    assert model.tokenizer.decode(ids) == model.chat.text.replace("{prompt}", prompt)


def test_a_prompt_longer_than_the_context_names_its_row():
    model = wrapped()
    with pytest.raises(ValueError, match=r"row 1 has 2,0\d\d tokens"):
        model.capture(["Hi", "x" * 2000])
    with pytest.raises(ValueError, match="row 0"):
        model.generate("x" * 990, max_new_tokens=32)
    with pytest.raises(ValueError, match="row 0 has 50,000,000 characters"):
        model.capture("x" * 50_000_000)


def test_every_form_of_prompts_gives_the_same_results_by_position():
    model = wrapped()
    expected = model.logprobs(PROMPTS)
    table = pd.DataFrame({"prompt": PROMPTS}, index=[5, 5, 0, 9, 2, 2])
    chats = [[{"role": "user", "content": prompt}] for prompt in PROMPTS]
    for prompts in (table, table["prompt"], chats, datasets.Dataset.from_dict({"prompt": PROMPTS})):
        assert torch.equal(model.logprobs(prompts), expected)
    assert rs.label(model, table, max_new_tokens=3)["reply"].tolist() == model.generate(
        PROMPTS, None, 3
    )
    assert model.generate([]) == []
    assert model.capture([]).values.shape == (0, 4, 32)


@pytest.mark.parametrize(
    ("prompts", "message"),
    [(["a", None], "row 1"), (7, "not int"), (pd.DataFrame({"text": ["a"]}), "no 'prompt' column")],
)
def test_bad_prompts_name_the_cause(prompts, message):
    with pytest.raises((TypeError, ValueError), match=message):
        wrapped().logprobs(prompts)
