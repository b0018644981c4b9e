"""Telling one set of weights from another.

The *fingerprint* says which model a direction belongs to. It is the same in every dtype. The
*digest* says whether saved results still hold, so it changes with any weight or setting at all.
"""

import copy
import hashlib
import re
from collections.abc import Iterator
from inspect import isroutine
from typing import TYPE_CHECKING, Any

import torch
import xxhash
from accelerate.utils import align_module_device
from torch import Tensor

from . import bridges

if TYPE_CHECKING:
    from .network import Network

#: Attributes and settings that change nothing that a model computes.
_IGNORED = {
    *("training", "name_or_path", "hf_device_map", "warnings_issued", "max_seq_len_cached"),
    *("_name_or_path", "transformers_version", "dtype", "use_cache", "output_attentions"),
}
_ADAPTER_SWITCHES = ("_active_adapter", "_disable_adapters")
_FUSED = re.compile("qkv|query_key_value|c_attn|gate_up_proj|W_pack", re.IGNORECASE)


class Packed:
    """Stands in for a linear layer's ``forward``, and holds its weight in another form."""

    checksum: bytes

    def unpack(self) -> None:
        """Give the layer back its weight and its own ``forward``."""
        raise NotImplementedError


def bit_sums(matrix: Tensor) -> Tensor:
    """The exact sums of each column's and each row's bit patterns."""
    bits = matrix.view({1: torch.int8, 2: torch.int16}.get(matrix.element_size(), torch.int32))
    return torch.cat([bits.sum(0), bits.sum(1)])


def checksum(tensor: Tensor) -> bytes:
    """Changes with any element. A GPU sends only sums, since its weights take seconds to copy."""
    matrix = torch.atleast_2d(tensor.detach()).flatten(1).contiguous()
    matrix = matrix if matrix.is_cpu else bit_sums(matrix).cpu()
    return xxhash.xxh3_64_digest(matrix.view(torch.uint8).numpy().data)


def _tensors(module: Any) -> Iterator[tuple[str, Tensor]]:
    """A module's own parameters and buffers, fetched if they are offloaded."""
    owned = {n: t for n, t in (module._parameters | module._buffers).items() if t is not None}
    if not any(tensor.is_meta for tensor in owned.values()):
        yield from owned.items()
        return
    with align_module_device(module):
        yield from ((name, getattr(module, name)) for name in owned)


def copies(added: list[Any], modules: list[Any]) -> str | None:
    """A digest of the weights that a bridge has copied or processed, if there are any."""
    held = [p for part in added if part._parameters for _, p in _tensors(part)]
    if held:
        own = {p.untyped_storage().data_ptr() for m in modules for p in m.parameters(False)}
        held = [p for p in held if p.untyped_storage().data_ptr() not in own]
    if held or any(vars(part).get("compatibility_mode") for part in added):
        return xxhash.xxh3_64_hexdigest(b"".join(map(checksum, held)))
    return None


def _signs(modules: list[Any]) -> frozenset[bytes]:
    """The signs of part of every matrix."""
    rows = [
        weight.detach()[len(weight) // 2].flatten()[:1024]
        for module in modules
        if module._parameters
        for name, weight in _tensors(module)
        if weight.ndim > 1 and name in module._parameters
    ]
    rows = [row.float() if row.element_size() == 1 else row for row in rows]
    signs = torch.cat([row.signbit().to(rows[0].device) for row in rows]).cpu()
    return frozenset(part.numpy().tobytes() for part in signs.split([*map(len, rows)]))


def _short(signs: frozenset[bytes]) -> str:
    return hashlib.sha256(b"".join(sorted(signs))).hexdigest()[:12]


def settings(values: dict[str, Any]) -> list[tuple[str, Any]]:
    """The numbers, switches, names and functions among some attributes, however they are nested."""
    found: list[tuple[str, Any]] = []
    for key, value in values.items():
        if key not in _IGNORED and (not str(key).startswith("_") or key in _ADAPTER_SWITCHES):
            value = dict(enumerate(value)) if isinstance(value, list | tuple) else value
            if isroutine(value) and key != "forward":
                code = getattr(value, "__code__", None)
                value = repr((value.__qualname__, code and (code.co_code, code.co_names)))
            if isinstance(value, dict | str | int | float):
                found.append((str(key), settings(value) if isinstance(value, dict) else value))
    return sorted(found, key=lambda item: item[0])


class Identity:
    """Reads a network's weights afresh each time, unless the network is private."""

    def __init__(self) -> None:
        self._seen: dict[str, frozenset[bytes]] = {}
        self._fingerprint: str | None = None
        self._digest: str | None = None

    def fingerprint(self, network: "Network") -> str:
        """A hash of the signs of part of every matrix."""
        with network.lock:
            if not (network.private and self._fingerprint):
                signs = _signs(network.refresh().modules)
                self._fingerprint = _short(signs)
                self._seen[self._fingerprint] = signs
            return self._fingerprint

    def continues(self, network: "Network", fingerprint: str) -> bool:
        """Whether a direction with another fingerprint belongs to this model all the same.

        It does if that is this model's without its adapters. It does too if the model has had it
        since it was loaded or wrapped, and most of its matrices still have those signs.
        """
        with network.lock:
            now = self._seen[self.fingerprint(network)]
            if fingerprint == _short(_signs(_without_adapters(network.modules))):
                return True
            names = (name for module in network.modules for name in module._modules)
            if fingerprint not in self._seen and any(map(_FUSED.search, names)):
                self._seen.setdefault(_format_1_fingerprint(network), now)
            then = self._seen.get(fingerprint, frozenset())
            return 2 * len(then & now) > len(then)

    def digest(self, network: "Network") -> str | None:
        """A hash of every weight and setting; ``None`` while the user's code takes part."""
        with network.lock:
            if network.refresh().customised or network.open_edits:
                return None
            if not (network.private and self._digest):
                config = network.config.to_dict()
                total = xxhash.xxh3_128(repr((network.copies, settings(config))).encode())
                for module in network.modules:
                    forward = type(module).forward
                    code = (type(module).__name__, forward.__module__, forward.__qualname__)
                    total.update(repr((code, settings(vars(module)))).encode())
                    total.update(b"".join(_checksums(module)))
                self._digest = total.hexdigest()
            return self._digest


def _without_adapters(modules: list[Any]) -> list[Any]:
    holders = [
        m._modules.get(n) for m in modules for n in getattr(type(m), "adapter_layer_names", ())
    ]
    added = {part for holder in holders if holder is not None for part in holder.modules()}
    return [module for module in modules if module not in added]


def _checksums(module: Any) -> Iterator[bytes]:
    packed = vars(module).get("forward")
    # Some rotary schemes rewrite their frequencies to suit each input.
    rewritten = re.search("dynamic|longrope", str(vars(module).get("rope_type")))
    for name, tensor in sorted(_tensors(module), key=lambda item: item[0]):
        if name == "weight" and isinstance(packed, Packed):
            yield packed.checksum
        elif rewritten and name.endswith("inv_freq") and "original" not in name:
            continue
        elif name != "bias" or tensor.any():  # A bridge gives the unembedding a bias of zeros.
            yield checksum(tensor)


def _format_1_fingerprint(network: "Network") -> str:
    """Format 1 also counted the parts into which a bridge splits a fused matrix."""
    network.expose()
    hf = network.hf
    if hf is not None and not network.wires:
        try:
            hf = copy.deepcopy(hf, {id(p): p for p in hf.parameters()})
            bridges.build(hf)
        except (ValueError, TypeError):  # With no bridge, format 1 has no value from this model.
            return ""
    return _short(_signs(list((network.lens if hf is None else hf).modules())))
