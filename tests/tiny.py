"""Tiny random models of several families, each with an untouched `transformers` copy."""

import copy
from functools import cache

import pandas as pd
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

import refusal_subspace as rs

#: Where the models under test run. Their plain copies stay on the CPU.
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
SPECIAL = ["<s>", "<|im_start|>", "<|im_end|>"]
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
SHAPE = {
    "vocab_size": 259,
    "hidden_size": 32,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "bos_token_id": 0,
    "eos_token_id": 2,
    "pad_token_id": None,
    "initializer_range": 0.15,
}
GATED = {"intermediate_size": 48, "num_key_value_heads": 2, "max_position_embeddings": 1024}
FAMILIES = {
    "llama": GATED,
    "qwen2": GATED,
    "qwen3": {**GATED, "head_dim": 16},
    "gemma2": {**GATED, "head_dim": 16, "sliding_window": 12, "attn_logit_softcapping": 2.0},
    "phi3": GATED,
    "gpt_neox": {"intermediate_size": 48},
    "gpt2": {},
    "mistral": {**GATED, "sliding_window": 12},
    "olmo2": GATED,
    "bloom": {},
}
PROMPTS = [
    "Translate: the cat",
    "Translate: the car is red",
    "Hi",
    "Translate: the cat",
    "A much longer prompt, which shares little with any of the others. " * 4,
    "Translate: the",
]


def tokenizer(template=TEMPLATE):
    """One token a byte. It adds a BOS of its own, pads right and has no pad token."""
    names = SPECIAL + sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({name: i for i, name in enumerate(names)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens(SPECIAL)
    core.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="<|im_end|>", chat_template=template
    )


def reference(family="llama", seed=0, **changes):
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(family, **{**SHAPE, **FAMILIES[family], **changes})
    hf = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    for name, parameter in hf.named_parameters():
        if parameter.ndim == 1 and "weight" in name:
            parameter.data += 0.3 * torch.randn_like(parameter)
    return hf.eval()


def bridge(hf):
    from transformer_lens.model_bridge.sources import build_bridge_from_module

    hf = copy.deepcopy(hf).to(DEVICE)
    return build_bridge_from_module(hf, type(hf).__name__, hf_config=hf.config)


def hooked(hf):
    """A real HookedTransformer with a tiny Llama's weights. Needs TransformerLens 3."""
    from transformer_lens import HookedTransformer, HookedTransformerConfig
    from transformer_lens.pretrained.weight_conversions import convert_llama_weights

    config = HookedTransformerConfig(
        n_layers=4, d_model=32, n_ctx=1024, d_head=8, n_heads=4, n_key_value_heads=2, d_mlp=48,
        d_vocab=259, act_fn="silu", normalization_type="RMS", positional_embedding_type="rotary",
        rotary_dim=8, final_rms=True, gated_mlp=True, eps=hf.config.rms_norm_eps, device="cpu",
    )  # fmt: skip
    lens = HookedTransformer(config)
    lens.load_state_dict(convert_llama_weights(hf, config), strict=False)
    return lens.to(DEVICE)


def build(family="llama", layout="auto", system=None, seed=0, **changes):
    """A fresh `rs` model, and the plain model that it should equal."""
    hf = reference("llama" if family == "hooked" else family, seed, **changes)
    lens = hooked(hf) if family == "hooked" else bridge(hf)
    return rs.wrap(lens, tokenizer(), system, layout=layout), hf


shared = cache(build)


def shared_model():
    return shared()[0]


class Verdicts(rs.judges.Judge):
    """A judge for random models, whose replies every real judge calls garbled."""

    def __init__(self, verdict):
        self.verdict = verdict

    def __call__(self, replies, prompts=None):
        return pd.Series([self.verdict(reply) for reply in replies], dtype=object)

    def __repr__(self):
        return "Verdicts()"

    _classify = None
