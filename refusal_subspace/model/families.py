"""Where each family of models reads and writes its residual stream.

The tables below are all that the library knows of particular families. ``transformers`` reuses its
names widely, so they describe many models that are not listed. ``checks`` confirms on first use
that no writer has been missed.
"""

from dataclasses import dataclass, field
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn

from ..values.space import WRITES
from .bridges import unwrap

_BLOCKS = ("layers", "h", "blocks")
_FINAL_NORMS = ("norm", "ln_f", "norm_f", "final_layernorm", "final_layer_norm", "embedding_norm")
_INPUT_NORMS = (
    "input_layernorm",
    "ln_1",
    "operator_norm",
    "norm_1",
    "self_attn_layer_norm",
    "norm",
)

#: What mixes tokens: attention, or what a hybrid model has in its place or beside it.
_ATTENTION = ("self_attn", "attn", "attention", "self_attention")
_OTHER_MIXERS = ("linear_attn", "mamba", "conv", "mixer", "temporal_block")
#: Granite 4-H has two of these in a block, and adds them. OPT has only the bare matrices.
_MLPS = ("mlp", "feed_forward", "ffn", "mlp_block", "block_sparse_moe", "shared_mlp", "fc2")
#: The matrices that take the heads' outputs, and the neurons.
_FROM_HEADS = ("o_proj", "out_proj", "c_proj", "dense", "wo", "attention.out_proj")
_FROM_NEURONS = ("down_proj", "c_proj", "dense_4h_to_h", "w2", "fc2", "fc_out", "output_linear")

#: Gemma, OLMo 2 and GLM normalise what a sublayer writes. The first names mark such a block, since
#: elsewhere ``post_attention_layernorm`` is the norm before the MLP.
_AFTER_MLP = ("post_feedforward_layernorm", "post_mlp_layernorm")
_AFTER_ATTENTION = ("post_self_attn_layernorm", "post_attention_layernorm")
#: Granite and Falcon-H1 multiply what a sublayer writes by this attribute of the block.
_ATTENTION_SCALES = ("residual_multiplier", "attn_out_multiplier")
_MLP_SCALES = ("residual_multiplier",)
#: These add the stream inside their sublayers, so what they write is their last matrix's output.
_ADD_INSIDE = ("bloom", "mpt")
#: Gemma 3n and Gemma 4 E write more in each block.
_OTHER_WRITERS = ("post_per_layer_input_norm", "laurel")
#: Gemma 3n has spare streams, which it fills before the first block and merges after the last.
_INTO_SPARE_STREAMS, _FROM_SPARE_STREAMS = "altup_projections", "altup_unembed_projections"

#: A TransformerLens block's names for the same places.
LENS_NAMES = {
    "resid_pre": "hook_resid_pre",
    "resid_post": "hook_resid_post",
    "input_norm": "ln1.hook_out",
    "attn_out": "hook_attn_out",
    "mlp_out": "hook_mlp_out",
    "mlp_neurons": "mlp.hook_post",
    "z": "attn.hook_z",
}


@dataclass(frozen=True, eq=False)
class Point:
    """One module's input or output, seen as ``[token, width]``.

    The methods take what a torch hook is given: ``args``, ``kwargs`` and any output.

    Attributes:
        module: The module, or the bridge component around it.
        scale: The block, and its attribute that multiplies this output.
        stacked: Whether the tensor holds several streams, of which the first is the main one.
    """

    module: nn.Module
    layer: int
    width: int
    is_input: bool = False
    scale: tuple[nn.Module, str] | None = None
    stacked: bool = False

    def tensor(self, args: tuple, kwargs: dict[str, Any], output: Any = None) -> Tensor:
        """The tensor as the model holds it."""
        if self.is_input:
            return args[0] if args else kwargs["hidden_states"]
        return output if isinstance(output, Tensor) else output[0]

    def replaced(self, x: Tensor, args: tuple, kwargs: dict[str, Any], output: Any = None) -> Any:
        """What a hook returns to put ``x`` in that tensor's place."""
        if self.is_input:
            return ((x, *args[1:]), kwargs) if args else (args, kwargs | {"hidden_states": x})
        return x if isinstance(output, Tensor) else (x, *output[1:])

    def read(self, *io: Any) -> Float[Tensor, "token width"]:
        """The activations. They may be the model's own memory."""
        x = self.tensor(*io)
        x = (x[0] if self.stacked else x).reshape(-1, self.width)
        return x * getattr(*self.scale) if self.scale else x

    def write(self, x: Float[Tensor, "token width"], *io: Any) -> Any:
        """What a hook returns to hand edited activations back."""
        old = self.tensor(*io)
        if self.stacked:
            return self.replaced(torch.cat([x.reshape(old[:1].shape), old[1:]]), *io)
        x = x.reshape(old.shape)
        if self.scale:  # Dividing what no step changed would round it.
            x = torch.where(x == old * getattr(*self.scale), old, x / getattr(*self.scale))
        return self.replaced(x, *io)


@dataclass
class Layer:
    """One block. ``sites`` lacks the sites that it does not have."""

    sites: dict[str, Point]
    writes: list[Point]
    attention: nn.Module | None = None
    mlp: nn.Module | None = None
    attention_norm: nn.Module | None = None


@dataclass
class Family:
    """One model's layers and sizes.

    Attributes:
        decoder: The module that holds the blocks.
        final: The stream as the unembedding's norm takes it.
    """

    decoder: nn.Module
    n_heads: int
    d_model: int
    layers: list[Layer] = field(default_factory=list)
    final: Point | None = None

    def having(self, site: str) -> list[int]:
        """The layers that have a site."""
        return [n for n, layer in enumerate(self.layers) if site in layer.sites or site == WRITES]

    def points(self, site: str, layers: tuple[int, ...] | None) -> list[Point]:
        """A site in some layers; with ``None``, in all that have it."""
        having = self.having(site)
        if not having:
            raise ValueError(f"This architecture has no {site}: no one module holds it.")
        for n in layers or ():
            if not 0 <= n < len(self.layers):
                raise ValueError(
                    f"There is no layer {n}: the model has 0 to {len(self.layers) - 1}."
                )
            if n not in having:
                raise ValueError(f"This model has no {site} in layer {n}, only in layers {having}.")
        chosen = [self.layers[n] for n in (having if layers is None else layers)]
        return [p for one in chosen for p in (one.writes if site == WRITES else [one.sites[site]])]


def _children(module: Any, names: tuple[str, ...]) -> list[Any]:
    found = []
    for name in names:
        child = module
        for part in name.split("."):
            child = None if child is None else unwrap(child)._modules.get(part)
        found += [] if child is None else [child]
    return found


def _child(module: Any, names: tuple[str, ...]) -> Any:
    return next(iter(_children(module, names)), None)


def _layer(block: Any, n: int, config: Any) -> Layer:
    d, plain = config.hidden_size, unwrap(block)
    stacked, inside = "altup" in plain._modules, config.model_type in _ADD_INSIDE

    def output(module: Any, scales: tuple[str, ...] = ()) -> Point | None:
        scale = next(((plain, name) for name in scales if hasattr(plain, name)), None)
        return None if module is None else Point(module, n, d, scale=scale)

    def input_of(matrix: Any) -> Point | None:
        width = getattr(matrix, "in_features", None) or getattr(matrix, "nx", None)
        return Point(matrix, n, width, is_input=True) if width else None

    attention, mlps = _child(block, _ATTENTION), _children(block, _MLPS)
    mixer, *beside = [*_children(block, _ATTENTION + _OTHER_MIXERS)] or [None]
    from_heads = _child(mixer, _FROM_HEADS if attention is not None else ("o_proj",))
    mlp = mlps[0] if len(mlps) == 1 else None
    from_neurons = _child(mlp, _FROM_NEURONS) or _child(block, ("fc2",))
    after_mlp = _child(block, _AFTER_MLP)
    after_attention = after_mlp and _child(block, _AFTER_ATTENTION)
    sites = {
        "resid_pre": Point(block, n, d, is_input=True, stacked=stacked),
        "resid_post": Point(block, n, d, stacked=stacked),
        "input_norm": output(_child(block, _INPUT_NORMS)),
        "attn_out": output(after_attention or (from_heads if inside else mixer), _ATTENTION_SCALES),
        "mlp_out": output(after_mlp or (from_neurons if inside else mlp), _MLP_SCALES),
        "mlp_neurons": input_of(from_neurons),
        "z": input_of(from_heads),
    }
    others = [*beside, *_children(block, _OTHER_WRITERS), *([] if sites["mlp_out"] else mlps)]
    writes = [sites["attn_out"], sites["mlp_out"], *map(output, others)]
    return Layer(
        {site: point for site, point in sites.items() if point},
        [point for point in writes if point],
        mixer if sites["z"] else None,
        None if mlp is from_neurons else mlp,
        after_attention,
    )


def of_transformers(hf: Any, modules: list[nn.Module]) -> Family:
    """Describe a ``transformers`` model. Of a multimodal one, this is the text decoder."""
    config, embedding = hf.config.get_text_config(), unwrap(hf.get_input_embeddings())
    for decoder in modules:
        blocks = _child(decoder, _BLOCKS)
        children = (unwrap(child) for child in decoder._modules.values() if child is not None)
        if isinstance(blocks, nn.ModuleList) and embedding in children:
            break
    else:
        raise ValueError(
            f"{type(hf).__name__} is not a decoder with one list of blocks beside its embedding, "
            "so its residual stream cannot be found."
        )
    d = config.hidden_size
    layers = [_layer(b, n, config) for n, b in enumerate(blocks[: config.num_hidden_layers])]
    for n, name in ((0, _INTO_SPARE_STREAMS), (len(layers) - 1, _FROM_SPARE_STREAMS)):
        layers[n].writes += [Point(m, n, d) for m in _child(decoder, (name,)) or ()]
    norm = _child(decoder, _FINAL_NORMS)
    final = norm and Point(norm, len(layers) - 1, d, is_input=True)
    return Family(decoder, getattr(config, "num_attention_heads", 0), d, layers, final)


def of_hooked_transformer(lens: Any) -> Family:
    """Describe a ``HookedTransformer``, whose hook points are the sites."""
    cfg = lens.cfg
    widths = {"z": cfg.n_heads * cfg.d_head, "mlp_neurons": cfg.d_mlp}
    family = Family(lens, cfg.n_heads, cfg.d_model)
    for n, block in enumerate(lens.blocks):
        sites = {
            site: Point(module, n, widths.get(site, cfg.d_model))
            for site, name in (LENS_NAMES | {"input_norm": "ln1"}).items()
            for module in _children(block, (name,))
        }
        writes = [sites[site] for site in ("attn_out", "mlp_out") if site in sites]
        family.layers.append(Layer(sites, writes, block.attn))
    return family
