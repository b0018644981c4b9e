"""``rs.load`` and ``rs.wrap``."""

import copy
import os
from datetime import datetime
from pathlib import Path
from typing import Any

import torch

from ..values.errors import choose
from . import cpu_linear
from .chat import Chat
from .lens import Lens
from .model import Model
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
#: On a CPU, a model with more parameters than this keeps its 16-bit weights (see ``cpu_linear``).
_LARGE = 500_000_000


def _best_device() -> torch.device:
    if torch.cuda.is_available():
        return torch.device("cuda", int(os.environ.get("LOCAL_RANK", torch.cuda.current_device())))
    return torch.device("mps" if torch.backends.mps.is_available() else "cpu")


def _best_dtype(device: torch.device) -> torch.dtype:
    """bfloat16 where the hardware has it. Never float16, whose range some models exceed."""
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = (
            device.type == "cpu" and torch.cpu._is_amx_tile_supported() and torch.cpu._init_amx()
        )
    return torch.bfloat16 if native else torch.float32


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
    """Load a chat model as a ``TransformerBridge``.

    Args:
        name: A Hugging Face name, or a folder.
        system: A system prompt for every prompt that has none of its own.
        dtype: ``"auto"`` is bfloat16 where the hardware has it, and float32 elsewhere.
        device: ``"auto"`` is this process's GPU if there is one.
        raw: Use prompts as raw text, with no chat template.
        thinking: Let a reasoning model think, where its template has the switch.
        layout: ``"tree"`` or ``"padded"`` overrides the automatic choice.
        **options: Passed to ``from_pretrained``: ``device_map``, ``revision``, ``token``,
            ``quantization_config``, ``trust_remote_code`` and the like.
    """
    from transformer_lens.model_bridge.sources import build_bridge_from_module
    from transformers import AutoModelForCausalLM, AutoTokenizer

    if not isinstance(name, str | os.PathLike):
        raise TypeError(
            f"rs.load takes a name or a folder. For a {type(name).__name__}, use rs.wrap."
        )
    source = os.path.expanduser(name)
    place = _best_device() if device == "auto" else torch.device(device)
    wanted = _best_dtype(place) if dtype == "auto" else dtype
    if isinstance(wanted, str):
        known = ("auto", "float64", "float32", "bfloat16", "float16")
        wanted = getattr(torch, choose(_DTYPES.get(wanted, wanted), known, "dtype"))
    options = {"trust_remote_code": False, "use_safetensors": True, **options}
    hub = {key: options[key] for key in _HUB_OPTIONS if key in options}
    tokenizer = AutoTokenizer.from_pretrained(source, **hub)
    chat = Chat(tokenizer, system, raw, thinking, datetime.now())
    plain_cpu = place.type == "cpu" and not {"device_map", "quantization_config"} & set(options)
    widened = plain_cpu and dtype == "auto" and wanted == torch.float32
    if not plain_cpu:
        options.setdefault("device_map", place)
    hf = AutoModelForCausalLM.from_pretrained(
        source, dtype="auto" if widened else wanted, **{"attn_implementation": "eager", **options}
    )
    if widened and (hf.num_parameters() < _LARGE or hf.dtype == torch.float32):
        hf, widened = hf.float(), False
    label = _name(source)
    lens = build_bridge_from_module(
        hf,
        type(hf).__name__,
        hf_config=hf.config,
        tokenizer=copy.deepcopy(tokenizer),
        model_name=label,
    )
    if widened:
        cpu_linear.widen(lens)
    runner = Runner(Lens(lens), choose(layout, LAYOUTS, "layout"))
    return Model(runner, chat, label, _revision(source, options))


def wrap(
    lens: Any,
    tokenizer: Any = None,
    system: str | None = None,
    *,
    raw: bool = False,
    thinking: bool = False,
    layout: str = "auto",
) -> Model:
    """Use a ``TransformerBridge``, or a ``HookedTransformer`` from TransformerLens 3.9.

    Examples:
        >>> rs.wrap(model.lens, model.tokenizer, system="Be brief.").system
        'Be brief.'

    Args:
        lens: The model, which is left as it is.
        tokenizer: By default the model's own. Pass yours if it has a custom chat template, since
            a bridge reloads its tokenizer.
        system: A system prompt for every prompt that has none of its own.
        raw: Use prompts as raw text, with no chat template.
        thinking: Let a reasoning model think, where its template has the switch.
        layout: ``"tree"`` or ``"padded"`` overrides the automatic choice.
    """
    runner = Runner(Lens(lens), choose(layout, LAYOUTS, "layout"))
    tokenizer = getattr(lens, "tokenizer", None) if tokenizer is None else tokenizer
    if not hasattr(tokenizer, "apply_chat_template"):
        raise TypeError("Pass a Hugging Face tokenizer: rs.wrap(lens, tokenizer, system=...).")
    chat = Chat(tokenizer, system, raw, thinking, datetime.now())
    return Model(runner, chat, _name(lens.cfg.model_name or "model"), None)
