"""Tiny random models of several families, each with an untouched `transformers` copy."""

import copy
import tempfile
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
WIDE = {**GATED, "head_dim": 16}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
HYBRID = {
    "layer_types": ["linear_attention", "full_attention"] * 2,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
WINDOWS = {"sliding_window": 12, "layer_types": ["sliding_attention", "full_attention"] * 2}
PER_LAYER = {
    "vocab_size_per_layer_input": 259,
    "hidden_size_per_layer_input": 8,
    "num_kv_shared_layers": 2,
    "pad_token_id": 2,
}
SCALED = {"residual_multiplier": 0.22, "embedding_multiplier": 3.0, "attention_multiplier": 0.2}
MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 8, "mamba_d_state": 8, "mamba_chunk_size": 16}
LATENT = {"kv_lora_rank": 16, "q_lora_rank": 16, "qk_rope_head_dim": 4, "qk_nope_head_dim": 8}
FAMILIES = {
    "llama": GATED,
    "qwen2": GATED,
    "qwen3": WIDE,
    "qwen3_moe": {**WIDE, **EXPERTS, "num_experts": 4},
    "qwen3_next": {
        **WIDE,
        **HYBRID,
        **EXPERTS,
        "num_experts": 4,
        "shared_expert_intermediate_size": 16,
    },
    "qwen3_5_text": {**WIDE, **HYBRID},
    "qwen3_vl": WIDE,
    "gemma2": {**WIDE, **WINDOWS, "attn_logit_softcapping": 2.0},
    "gemma3_text": {**WIDE, **WINDOWS},
    "gemma3": {**WIDE, **WINDOWS},
    "gemma3n_text": {
        **WIDE,
        **WINDOWS,
        **PER_LAYER,
        "laurel_rank": 4,
        "activation_sparsity_pattern": [0.0] * 4,
    },
    "gemma4_text": {**WIDE, **WINDOWS, **PER_LAYER, "global_head_dim": 24},
    "olmo2": GATED,
    "granite": {**GATED, **SCALED},
    "granitemoehybrid": {
        **GATED,
        **SCALED,
        **MAMBA,
        "layer_types": ["mamba", "attention"] * 2,
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
        "shared_intermediate_size": 16,
    },
    "phi3": GATED,
    "mistral": {**GATED, "sliding_window": 12},
    "ministral": {**WIDE, **WINDOWS},
    "mistral3": WIDE,
    "gpt_oss": {
        **WIDE,
        **WINDOWS,
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e4},
    },
    "lfm2": {
        **GATED,
        "layer_types": ["conv", "full_attention"] * 2,
        "block_auto_adjust_ff_dim": False,
    },
    "deepseek_v3": {
        **GATED,
        **EXPERTS,
        **LATENT,
        "v_head_dim": 6,
        "num_key_value_heads": 4,
        "n_routed_experts": 4,
        "n_group": 1,
        "topk_group": 1,
        "first_k_dense_replace": 2,
    },
    "gpt_neox": {"intermediate_size": 48},
    "gpt2": {},
    "opt": {"ffn_dim": 48, "word_embed_proj_dim": 32, "init_std": 0.15, "pad_token_id": 2},
    "bloom": {"tie_word_embeddings": False},
}
TOWER = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 4,
    "num_attention_heads": 2,
}
PICTURE = {**TOWER, "image_size": 16, "patch_size": 4}
#: The text model's type, and the vision tower. The tower has as many layers, to be mistaken for it.
MULTIMODAL = {
    "gemma3": ("gemma3_text", PICTURE),
    "mistral3": ("mistral", {**PICTURE, "model_type": "pixtral", "head_dim": 8}),
    "qwen3_vl": (
        "qwen3_vl_text",
        {
            "depth": 4,
            "hidden_size": 16,
            "intermediate_size": 16,
            "num_heads": 2,
            "out_hidden_size": 32,
            "deepstack_visual_indexes": [1],
        },
    ),
}
#: Llamas that are held in other ways.
VARIANTS = ["lora", "4-bit", "offloaded"]
_FOLDER = tempfile.TemporaryDirectory()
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
    # Not ByteLevel's, under which half of a random model's tokens would decode alike.
    spaces = [decoders.Replace("Ġ", " "), decoders.Replace("Ċ", "\n")]
    core.decoder = decoders.Sequence([*spaces, decoders.Fuse()])
    core.add_special_tokens(SPECIAL)
    core.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="<|im_end|>", chat_template=template
    )


def reference(family="llama", seed=0, **changes):
    torch.manual_seed(seed)
    settings, auto = {**SHAPE, **FAMILIES[family], **changes}, transformers.AutoModelForCausalLM
    if family in MULTIMODAL:
        text, vision = MULTIMODAL[family]
        settings = {"text_config": {**settings, "model_type": text}, "vision_config": dict(vision)}
        settings["tie_word_embeddings"] = settings["text_config"]["tie_word_embeddings"] = False
        auto = transformers.AutoModelForImageTextToText
    config = transformers.AutoConfig.for_model(family, **settings)
    hf = auto.from_config(config, attn_implementation="eager")
    for name, parameter in hf.named_parameters():
        if (parameter.ndim == 1 and "weight" in name) or "altup" in name:
            parameter.data += 0.3 * torch.randn_like(parameter)
    for name, buffer in hf.named_buffers():
        if name.endswith("layer_scalar"):
            buffer.uniform_(0.5, 1.5)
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


def saved(hf):
    folder = tempfile.mkdtemp(dir=_FOLDER.name)
    hf.save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return folder


def with_lora(hf, seed=0):
    import peft

    torch.manual_seed(seed)
    targets = ["q_proj", "o_proj", "down_proj"]
    config = peft.LoraConfig(r=4, target_modules=targets, init_lora_weights=False, lora_dropout=0.5)
    return peft.get_peft_model(hf, config).eval()


def _variant(name, hf, **options):
    if name == "lora":
        ours = with_lora(copy.deepcopy(hf).to(DEVICE))
        return rs.wrap(ours, tokenizer(), **options), copy.deepcopy(ours).cpu().merge_and_unload()
    folder = saved(hf)
    if name == "offloaded":
        places = dict.fromkeys(["model.embed_tokens", "model.norm", "model.rotary_emb"], "cpu")
        places |= {"lm_head": "disk"} | {
            f"model.layers.{n}": "disk" if n % 2 else "cpu" for n in range(4)
        }
        options |= {"device_map": places, "offload_folder": f"{folder}/offload"}
        return rs.load(folder, dtype="float32", **options), hf
    from bitsandbytes.functional import dequantize_4bit

    config = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    model = rs.load(folder, dtype="float32", quantization_config=config, **options)
    for path, module in model.hf.named_modules():
        if hasattr(getattr(module, "weight", None), "quant_state"):
            # On some CPUs its kernel rounds to bfloat16, which the reference could not match.
            module.support_avx512bf16_for_cpu = False
            weight = dequantize_4bit(module.weight.data, module.weight.quant_state)
            hf.get_submodule(path).weight.data = weight.cpu()
    return model, hf


def build(family="llama", layout="auto", system=None, seed=0, bridged=False, **changes):
    """A fresh `rs` model, and the plain model that it should equal."""
    hf = reference(family if family in FAMILIES else "llama", seed, **changes)
    if family in VARIANTS:
        return _variant(family, hf, system=system, layout=layout)
    if family in MULTIMODAL or family == "ministral":
        return rs.load(saved(hf), system, "float32", layout=layout), hf
    ours = hooked(hf) if family == "hooked" else bridge(hf) if bridged else copy.deepcopy(hf)
    return rs.wrap(ours.to(DEVICE), tokenizer(), system, layout=layout), hf


shared = cache(build)


def shared_model():
    return shared()[0]


def left_padded(model, prompts):
    rows = [ids.tolist() for ids in model.encode(prompts)]
    width = max(map(len, rows))
    ids = [[2] * (width - len(row)) + row for row in rows]
    mask = [[0] * (width - len(row)) + [1] * len(row) for row in rows]
    batch = {"input_ids": ids, "attention_mask": mask}
    return {name: torch.tensor(rows, device=model.hf.device) for name, rows in batch.items()}


def plain_replies(model, hf, batch, n, **options):
    new = hf.generate(**batch, max_new_tokens=n, pad_token_id=2, eos_token_id=2, **options)
    width = batch["input_ids"].shape[1]
    return model.tokenizer.batch_decode(new[:, width:], skip_special_tokens=True)


class Verdicts(rs.judges.Judge):
    """A judge for random models, whose replies every real judge calls garbled."""

    def __init__(self, verdict):
        self.verdict = verdict

    def __call__(self, replies, prompts=None):
        return pd.Series([self.verdict(reply) for reply in replies], dtype=object)

    def __repr__(self):
        return "Verdicts()"

    _classify = None
