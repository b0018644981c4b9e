"""``rs.load`` and ``rs.wrap``."""

import os
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Any

import torch

from ..values.errors import choose
from . import checks
from .chat import Chat
from .model import Model
from .network import Network
from .runner import LAYOUTS, Runner

_DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16", "half": "float16"}
_HUB_OPTIONS = (
    "revision",
    "token",
    "trust_remote_code",
    "cache_dir",
    "local_files_only",
    "subfolder",
)


def _best_device() -> torch.device:
    if torch.cuda.is_available():
        return torch.device("cuda", int(os.environ.get("LOCAL_RANK", torch.cuda.current_device())))
    return torch.device("mps" if torch.backends.mps.is_available() else "cpu")


def _cpu_has_bfloat16() -> bool:
    """AVX512-BF16, which every CPU with AMX has too, or Arm's instructions."""
    arm = hasattr(torch.cpu, "get_capabilities") and torch.cpu.get_capabilities().get("bf16", False)
    return torch.cpu._is_avx512_bf16_supported() or (arm and torch.backends.mkldnn.is_available())


def _best_dtype(device: torch.device, stored: torch.dtype | None) -> torch.dtype:
    """The fastest dtype with enough range. Float16 has it only for a model published in float16."""
    if device.type == "cpu":
        return torch.bfloat16 if _cpu_has_bfloat16() else torch.float32
    if device.type == "mps":
        native, otherwise = torch.backends.mps.is_macos_or_newer(14, 0), torch.float32
    else:  # An older GPU emulates bfloat16, in half the memory of float32.
        native = device.type != "cuda" or torch.cuda.is_bf16_supported(including_emulation=False)
        otherwise = torch.bfloat16
    return torch.bfloat16 if native else torch.float16 if stored == torch.float16 else otherwise


def _config(source: str, hub: dict[str, Any]) -> Any:
    """The checkpoint's configuration; ``None`` for an adapter, which names its own base model."""
    from transformers import AutoConfig
    from transformers.utils import find_adapter_config_file

    where = {key: value for key, value in hub.items() if key != "trust_remote_code"}
    if find_adapter_config_file(source, **where):
        return None
    return AutoConfig.from_pretrained(source, **hub)


def _model_class(config: Any) -> Any:
    """Some vision-language checkpoints have no text-only class. Their towers are left unused."""
    import transformers as t

    kind = type(config)
    if kind not in t.MODEL_FOR_CAUSAL_LM_MAPPING and kind in t.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return t.AutoModelForImageTextToText
    return t.AutoModelForCausalLM


def _name(source: str) -> str:
    """A folder is known by its last part, so that shared results hold no path."""
    return Path(source).resolve().name if Path(source).is_dir() else source


def _revision(source: str, options: dict[str, Any]) -> str | None:
    """The commit that a hub name resolved to."""
    from huggingface_hub import try_to_load_from_cache

    if Path(source).is_dir():
        return None
    revision = options.get("revision")
    found = try_to_load_from_cache(source, "config.json", options.get("cache_dir"), revision)
    return Path(found).parent.name if isinstance(found, str) else revision


def load(
    name: str | os.PathLike[str],
    system: str | None = None,
    dtype: str | torch.dtype = "auto",
    device: str | torch.device = "auto",
    *,
    raw: bool = False,
    thinking: bool = False,
    layout: str = "auto",
    **options: Any,
) -> Model:
    """Load a chat model.

    Args:
        name: A Hugging Face name, or a folder.
        system: A system prompt for every prompt that has none of its own.
        dtype: ``"auto"`` is bfloat16, except on a CPU that lacks it, where it is float32.
        device: ``"auto"`` is this process's GPU if there is one.
        raw: Use prompts as raw text, with no chat template.
        thinking: Let a reasoning model think, where its template has the switch.
        layout: ``"tree"`` or ``"padded"`` overrides the automatic choice.
        **options: Passed to ``from_pretrained``: ``device_map``, ``revision``, ``token``,
            ``quantization_config``, ``trust_remote_code`` and the like.
    """
    from transformers import AutoTokenizer

    if not isinstance(name, str | os.PathLike):
        raise TypeError(
            f"rs.load takes a name or a folder. For a {type(name).__name__}, use rs.wrap."
        )
    source = os.path.expanduser(name)
    place = _best_device() if device == "auto" else torch.device(device)
    layout = choose(layout, LAYOUTS, "layout")
    if isinstance(dtype, str) and dtype != "auto":
        known = ("auto", "float64", "float32", "bfloat16", "float16")
        dtype = getattr(torch, choose(_DTYPES.get(dtype, dtype), known, "dtype"))
    options = {"trust_remote_code": False, "use_safetensors": True, **options}
    hub = {key: options[key] for key in _HUB_OPTIONS if key in options}
    tokenizer = AutoTokenizer.from_pretrained(source, **hub)
    chat = Chat(tokenizer, system, raw, thinking, datetime.now())
    config = _config(source, hub)
    stored = getattr(config, "dtype", None)
    wanted = _best_dtype(place, stored) if dtype == "auto" else dtype
    plain_cpu = place.type == "cpu" and not {"device_map", "quantization_config"} & set(options)
    if not plain_cpu:
        options.setdefault("device_map", place)
    packs = plain_cpu and wanted == torch.float32 and config is not None
    packs = packs and not hasattr(config, "quantization_config")
    # A large model is widened one matrix at a time, so that it is never whole in float32.
    narrow = packs and dtype == "auto" and stored in (torch.bfloat16, torch.float16)
    hf = _model_class(config).from_pretrained(
        source, dtype=stored if narrow else wanted, **{"attn_implementation": "eager", **options}
    )
    network = Network.of(hf)
    network.private = True
    if packs:
        _pack(network)
    return Model(Runner(network, layout), chat, _name(source), _revision(source, options))


def _pack(network: Network) -> None:
    """Hand the large matrices to the CPU kernel, and make the rest float32."""
    with suppress(ImportError):  # The first call will say that the tree is missing.
        from .tree import pack_linears

        pack_linears(network)
    network.hf.float().config.dtype = torch.float32
    for module in network.modules:
        if hasattr(module, "scalar_embed_scale"):  # Gemma's, which a 16-bit load has rounded.
            module.embed_scale.fill_(module.scalar_embed_scale)
    if not checks.finite(network):  # The model reads some packed layer's weight for itself.
        network.expose()


def wrap(
    lens: Any,
    tokenizer: Any = None,
    system: str | None = None,
    *,
    raw: bool = False,
    thinking: bool = False,
    layout: str = "auto",
) -> Model:
    """Use a model that you have already.

    Examples:
        >>> rs.wrap(model.hf, model.tokenizer, system="Be brief.").system
        'Be brief.'

    Args:
        lens: A ``transformers`` or PEFT model, a ``TransformerBridge``, or a ``HookedTransformer``
            from TransformerLens 3.9. It is left as it is, and later changes to it count.
        tokenizer: Its tokenizer. A TransformerLens model has its own, but a bridge reloads it, so
            pass yours if it has a custom chat template.
        system: A system prompt for every prompt that has none of its own.
        raw: Use prompts as raw text, with no chat template.
        thinking: Let a reasoning model think, where its template has the switch.
        layout: ``"tree"`` or ``"padded"`` overrides the automatic choice.
    """
    network = Network.of(lens)
    tokenizer = getattr(lens, "tokenizer", None) if tokenizer is None else tokenizer
    tokenizer = getattr(tokenizer, "tokenizer", tokenizer)  # A processor holds one.
    if not hasattr(tokenizer, "apply_chat_template"):
        raise TypeError("Pass a Hugging Face tokenizer: rs.wrap(model, tokenizer, system=...).")
    chat = Chat(tokenizer, system, raw, thinking, datetime.now())
    name = lens.cfg.model_name if lens is network.lens else network.hf.name_or_path
    runner = Runner(network, choose(layout, LAYOUTS, "layout"))
    return Model(runner, chat, _name(name or "model"), None)
