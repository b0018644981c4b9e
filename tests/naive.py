"""The slow, independent reference: one prompt at a time, in plain `transformers`, with no cache."""

from contextlib import ExitStack

import torch

PARTS = {
    "gpt2": ("transformer.h", "ln_1", "attn", "mlp", "attn.c_proj"),
    "gpt_neox": ("gpt_neox.layers", "input_layernorm", "attention", "mlp", "attention.dense"),
    "gemma2": (
        "model.layers",
        "input_layernorm",
        "post_attention_layernorm",
        "post_feedforward_layernorm",
        "self_attn.o_proj",
    ),
    "olmo2": (
        "model.layers",
        None,
        "post_attention_layernorm",
        "post_feedforward_layernorm",
        "self_attn.o_proj",
    ),
    "bloom": (
        "transformer.h",
        "input_layernorm",
        "self_attention.dense",
        "mlp.dense_4h_to_h",
        None,
    ),
}
LLAMA = ("model.layers", "input_layernorm", "self_attn", "mlp", "self_attn.o_proj")


def ids(tokenizer, prompt, system=None):
    chat = [{"role": "system", "content": system}] * bool(system)
    chat.append({"role": "user", "content": prompt})
    return tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)


def forward(hf, tokens, change=None):
    """Last logits, and {(site, layer): [pos, d]}. `change(site, layer, x)` edits x, [pos, d]."""
    blocks, norm, attn, mlp, out = PARTS.get(hf.config.model_type, LLAMA)
    seen = {}

    def visit(site, layer, value):
        x = value if isinstance(value, torch.Tensor) else value[0]
        seen[site, layer] = change(site, layer, x[0].clone()) if change else x[0].clone()
        x = seen[site, layer][None].clone()
        return x if isinstance(value, torch.Tensor) else (x, *value[1:])

    with ExitStack() as stack, torch.no_grad():
        for layer, block in enumerate(hf.get_submodule(blocks)):
            for site, name in {"resid_pre": "", "z": out}.items():
                if name is not None:
                    hook = lambda _, args, s=site, n=layer: visit(s, n, args)  # noqa: E731
                    stack.enter_context(block.get_submodule(name).register_forward_pre_hook(hook))
            outputs = {"input_norm": norm, "attn_out": attn, "mlp_out": mlp, "resid_post": ""}
            for site, name in outputs.items():
                if name is not None:
                    hook = lambda _, args, y, s=site, n=layer: visit(s, n, y)  # noqa: E731
                    stack.enter_context(block.get_submodule(name).register_forward_hook(hook))
        return hf(torch.tensor([list(tokens)]), use_cache=False).logits[0, -1], seen


def generate(hf, tokenizer, tokens, n, change=None, stop=(2,)):
    new = []
    for _ in range(n):
        token = int(forward(hf, [*tokens, *new], change)[0].argmax())
        if token in stop:
            break
        new.append(token)
    return tokenizer.decode(new, skip_special_tokens=True)


def ablation(unit):
    def change(site, layer, x):
        stream = site in ("resid_pre", "attn_out", "mlp_out")
        return x - (x @ unit)[:, None] * unit if stream else x

    return change


def addition(vector, at_layer, positions=slice(None)):
    def change(site, layer, x):
        if (site, layer) == ("resid_pre", at_layer):
            x[positions] += vector
        return x

    return change


def log_odds(logits, tokens):
    p = logits.double().softmax(-1)[list(tokens)].sum()
    return float(p.log() - (1 - p).log())


def error(ours, theirs):
    return float((ours - theirs).norm() / theirs.norm())
