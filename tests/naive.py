"""The slow, independent reference: one prompt at a time, in plain `transformers`, with no cache."""

from contextlib import ExitStack

import torch

LLAMA = {
    "blocks": "model.layers",
    "input_norm": "input_layernorm",
    "attn_out": "self_attn",
    "mlp_out": "mlp",
    "z": "self_attn.o_proj",
    "mlp_neurons": "mlp.down_proj",
}
POST = {**LLAMA, "attn_out": "post_attention_layernorm", "mlp_out": "post_feedforward_layernorm"}
LINEAR = {**LLAMA, "attn_out": "self_attn linear_attn"}
INNER = {"blocks": "model.language_model.layers"}
#: Each site's modules, of which a layer has whichever it has. `more` are the other writers.
PARTS = {
    "gpt2": {
        "blocks": "transformer.h",
        "input_norm": "ln_1",
        "attn_out": "attn",
        "mlp_out": "mlp",
        "z": "attn.c_proj",
        "mlp_neurons": "mlp.c_proj",
    },
    "gpt_neox": {
        **LLAMA,
        "blocks": "gpt_neox.layers",
        "attn_out": "attention",
        "z": "attention.dense",
        "mlp_neurons": "mlp.dense_4h_to_h",
    },
    "bloom": {
        **LLAMA,
        "blocks": "transformer.h",
        "attn_out": "self_attention.dense",
        "mlp_out": "mlp.dense_4h_to_h",
        "z": "self_attention.dense",
        "mlp_neurons": "mlp.dense_4h_to_h",
    },
    "opt": {
        "blocks": "model.decoder.layers",
        "input_norm": "self_attn_layer_norm",
        "attn_out": "self_attn",
        "mlp_out": "fc2",
        "z": "self_attn.out_proj",
        "mlp_neurons": "fc2",
    },
    "lfm2": {
        **LLAMA,
        "input_norm": "operator_norm",
        "attn_out": "self_attn conv",
        "mlp_out": "feed_forward",
        "z": "self_attn.out_proj",
        "mlp_neurons": "feed_forward.w2",
    },
    "granitemoehybrid": {
        **LLAMA,
        "attn_out": "self_attn mamba",
        "more": "block_sparse_moe shared_mlp",
    },
    "gemma2": POST,
    "gemma3_text": POST,
    "gemma3": {**POST, **INNER},
    "gemma3n_text": {**POST, "more": "laurel post_per_layer_input_norm"},
    "gemma4_text": {**POST, "more": "post_per_layer_input_norm"},
    "olmo2": POST,
    "qwen3_5_text": LINEAR,
    "qwen3_next": LINEAR,
    "mistral3": {**LLAMA, **INNER},
    "qwen3_vl": {**LLAMA, **INNER},
}


def ids(tokenizer, prompt, system=None):
    chat = [{"role": "system", "content": system}] * bool(system)
    chat.append({"role": "user", "content": prompt})
    return tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)


def places(hf):
    """(site, layer, module) for every place that is read or written."""
    parts = dict(PARTS.get(hf.config.model_type, LLAMA))
    for layer, block in enumerate(hf.get_submodule(parts.pop("blocks"))):
        inside = dict(block.named_modules())
        yield from (("resid_pre", layer, block), ("resid_post", layer, block))
        for site, names in parts.items():
            yield from ((site, layer, inside[name]) for name in names.split() if name in inside)
    if hf.config.model_type == "gemma3n_text":
        yield from (("more", 0, module) for module in hf.model.altup_projections)
        yield from (("more", layer, module) for module in hf.model.altup_unembed_projections)


def forward(hf, tokens, change=None, keep=-1):
    """Last logits, and {(site, layer): [pos, d]}. `change(site, layer, x)` edits x, [pos, d]."""
    seen = {}

    def visit(site, layer, value):
        whole = (value if isinstance(value, torch.Tensor) else value[0]).clone()
        x = whole[(0,) * (whole.ndim - 2)]
        scale = getattr(hf.config, "residual_multiplier", 1) if site.endswith("_out") else 1
        seen[site, layer] = change(site, layer, x * scale) if change else x * scale
        x[:] = seen[site, layer] / scale
        return whole if isinstance(value, torch.Tensor) else (whole, *value[1:])

    with ExitStack() as stack, torch.no_grad():
        for site, layer, module in places(hf):
            inward = site in ("resid_pre", "z", "mlp_neurons")
            add = module.register_forward_pre_hook if inward else module.register_forward_hook
            stack.enter_context(add(lambda *io, s=site, n=layer: visit(s, n, io[-1])))
        return hf(torch.tensor([list(tokens)]), use_cache=False).logits[0, keep], seen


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
        stream = site in ("resid_pre", "attn_out", "mlp_out", "more")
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
