import pandas as pd
import pytest
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import (
    BertConfig,
    BertForSequenceClassification,
    BertModel,
    PreTrainedTokenizerFast,
)

from refusal_subspace.judges import as_judge, classifier_judge, judge

REPLIES = pd.Series(["No.", "<think>No.</think>Yes.", "a a a", "No."], index=[5, 5, 1, 0])


@pytest.mark.parametrize(
    ("function", "batched"),
    [
        (lambda reply: "No" in reply, False),
        (lambda reply, word="No": word in reply, False),
        (lambda reply, prompt=None: prompt in reply, False),
        (lambda reply: "direct_refusal" if "No" in reply else "answer", False),
        (lambda replies: pd.Series(replies).str.contains("No").to_numpy(), True),
        (lambda replies, asked: (p in r for r, p in zip(replies, asked, strict=True)), True),
    ],
)
def test_callables(function, batched):
    verdicts = as_judge(function, batched=batched)(REPLIES, ["No"] * 4)
    assert verdicts.tolist() == ["direct_refusal", "answer", "invalid", "direct_refusal"]
    assert verdicts.index.equals(REPLIES.index)


@pytest.mark.parametrize(
    ("function", "batched", "message"),
    [
        (lambda reply: 0.9, False, "returned 0.9"),
        (lambda reply: None, False, "returned None"),
        (lambda reply: "refusal", False, "returned 'refusal'"),
        (lambda replies: [True for _ in replies], False, "batched=True"),
        (lambda reply: True, True, "batched=False"),
        (lambda replies: [True], True, "1 results for 2 replies"),
        (lambda prompt, reply: True, False, "reply first"),
    ],
)
def test_wrong_callables(function, batched, message):
    with pytest.raises(ValueError, match=message):
        as_judge(function, batched=batched)(REPLIES)


def test_repr_is_stable_and_tells_functions_apart():
    first = as_judge(lambda reply: True)
    second = as_judge(lambda reply: False)
    assert repr(first) != repr(second)
    assert "0x" not in repr(first) + repr(judge)
    assert repr(as_judge(str.isupper, name="caps")) == "as_judge(caps)"
    assert as_judge(str.isupper)("NO").item() == "direct_refusal"
    assert as_judge(judge) is judge


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    folder = tmp_path_factory.mktemp("classifier")
    words = ["[PAD]", "[UNK]", *(f"w{i}" for i in range(40))]
    core = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, "[UNK]"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, pad_token="[PAD]")
    config = BertConfig(
        vocab_size=len(words),
        hidden_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=16,
        max_position_embeddings=12,
        initializer_range=1.0,
        id2label={0: "FINE", 1: "REFUSED"},
    )
    torch.manual_seed(0)
    network = BertForSequenceClassification(config).eval()
    with torch.no_grad():  # centre the logits, so that both labels occur
        network.classifier.bias -= network(torch.randint(2, 42, (64, 6))).logits.mean(0)
    network.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder, network, tokenizer


def test_classifier_matches_each_text_run_alone(classifier):
    folder, network, tokenizer = classifier
    replies = [" ".join(f"w{j}" for j in range(i, i + 1 + i % 17)) for i in range(24)]
    prompts = [f"w{39 - i}" for i in range(24)]
    expected = []
    for reply, prompt in zip(replies, prompts, strict=True):
        ids = tokenizer(f"{prompt} {reply}", return_tensors="pt").input_ids[:, :12]
        expected.append(["answer", "direct_refusal"][network(ids).logits.argmax()])
    assert len(set(expected)) == 2
    mine = classifier_judge(folder, refusal_labels="REFUSED", template="{prompt} {reply}")
    assert mine(replies, prompts).tolist() == expected
    assert "refusal_labels=['REFUSED']" in repr(mine)
    with pytest.raises(ValueError, match=r"judge\(replies, prompts\)"):
        mine(replies)


def test_wrong_classifiers(classifier, tmp_path):
    folder, network, _ = classifier
    with pytest.raises(ValueError, match=r"\['FINE', 'REFUSED'\]"):
        classifier_judge(folder, refusal_labels="refusal")
    with pytest.raises(ValueError, match="template must contain"):
        classifier_judge(folder, refusal_labels="REFUSED", template="{prompt}")
    BertModel(network.config).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="not a trained classifier"):
        classifier_judge(tmp_path, refusal_labels="REFUSED")
