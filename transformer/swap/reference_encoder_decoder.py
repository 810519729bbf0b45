"""Rules for the Annotated Transformer's encoder-decoder: ours, or a copy in the user's file."""

import torch
from torch import Tensor, nn

from fusedformer.kernels.attention.checks import MAX_HEAD_DIM
from fusedformer.transformer.fused import encoder_decoder_modules as forms
from fusedformer.transformer.models import encoder_decoder as naive
from fusedformer.transformer.modules.rotary import RotaryEmbedding
from fusedformer.transformer.swap.mechanism import original_class
from fusedformer.transformer.swap.plan import Change, LeftAlone, Plan
from fusedformer.transformer.swap.probe import randn
from fusedformer.transformer.swap.reference_probe import (
    Cases,
    change_into,
    confirm,
    confirmed,
    has_children,
    require_members,
    require_swapped,
    width,
)

# Past the usual sizes of a local window or a block.
_LONG = 520


def examine_attention(module: nn.Module, plan: Plan) -> Change | None:
    """Multi-headed attention with four `linears`."""
    if isinstance(module, forms.FusedMultiHeadedAttention):
        return Change("fused attention")
    heads, head_dim = getattr(module, "h", None), getattr(module, "d_k", None)
    linears = module._modules.get("linears")
    if not (
        type(linears) is nn.ModuleList and isinstance(heads, int) and isinstance(head_dim, int)
    ):
        return None
    require_members(module, "linears", "dropout", optional=("rotary",))
    if type(module._modules.get("rotary")) not in (RotaryEmbedding, type(None)):
        raise LeftAlone("its `rotary` is not fusedformer's RotaryEmbedding")
    if len(linears) != 4:
        raise LeftAlone(f"it has {len(linears)} linears, where the reference has 4")
    if head_dim > MAX_HEAD_DIM:
        raise LeftAlone(f"its head dim is {head_dim}, and the kernels take up to {MAX_HEAD_DIM}")
    confirm(
        module,
        plan,
        {original_class(module): (naive.MultiHeadedAttention, {"rotary": None})},
        lambda: _attention_cases(*(width(linear) for linear in linears[:3])),
        linears=list(linears),
    )

    def forget() -> None:
        if "attn" in vars(module):
            vars(module)["attn"] = None

    return change_into(forms.SwappedAttention, "fused attention", module, 4, edit=forget)


def _mask(*shape: int) -> Tensor:
    visible = torch.rand(shape) < 0.6
    visible[..., 0] = True
    return visible


def _attention_cases(query_width: int, key_width: int, value_width: int) -> Cases:
    def inputs(batch: int, queries: int, keys: int, size: float = 1.0) -> tuple[Tensor, ...]:
        query, key = randn(batch, queries, query_width), randn(batch, keys, key_width)
        return query * size, key * size, randn(batch, keys, value_width)

    blind = _mask(2, 5, 7)
    blind[0, 2] = False
    cases = {
        "a [B, L, S] mask": (*inputs(3, 5, 7), _mask(3, 5, 7)),
        "no mask": (*inputs(2, 6, 6), None),
        "a [B, 1, S] mask of integers": (*inputs(2, 3, 7), _mask(2, 1, 7) * (torch.arange(7) - 9)),
        "a [1, L, L] mask of floats": (*inputs(2, 6, 6), naive.subsequent_mask(6) * 0.25),
        "a row that sees nothing": (*inputs(2, 5, 7), blind),
        "large scores": (*inputs(1, 9, 9, size=6.0), None),
        "many keys": (*inputs(1, 1, _LONG), None),
    }
    if query_width == key_width == value_width:
        x = randn(2, 4, query_width)
        cases["self-attention"] = (x, x, x, None)
    return cases


def examine_feed_forward(module: nn.Module, plan: Plan) -> Change | None:
    """`w_2(dropout(relu(w_1(x))))`."""
    if not has_children(module, "w_1", "w_2", "dropout"):
        return None
    require_members(module, "w_1", "w_2", "dropout")
    first, second = module.get_submodule("w_1"), module.get_submodule("w_2")
    confirm(
        module,
        plan,
        {original_class(module): (naive.PositionwiseFeedForward, {})},
        lambda: {
            "ordinary inputs": (randn(2, 3, width(first)),),
            "large inputs": (100 * randn(1, 2, width(first)),),
        },
        linears=[first, second],
    )
    return change_into(forms.SwappedFeedForward, "fused bias + ReLU + dropout", module, 1)


def examine_layer(module: nn.Module, plan: Plan) -> Change | None:
    """An encoder or decoder layer whose attention, feed-forward network and norms are swapped."""
    if not has_children(module, "self_attn", "feed_forward", "sublayer"):
        return None
    decodes = has_children(module, "src_attn")
    names = ("self_attn", "src_attn") if decodes else ("self_attn",)
    require_members(module, *names, "feed_forward", "sublayer")
    connections = module.get_submodule("sublayer")
    if type(connections) is not nn.ModuleList or len(connections) != len(names) + 1:
        raise LeftAlone(f"its `sublayer` is not a ModuleList of {len(names) + 1} connections")
    for connection in connections:
        require_members(connection, "norm", "dropout")
    attentions = [module.get_submodule(name) for name in names]
    network = module.get_submodule("feed_forward")
    norms = [connection.get_submodule("norm") for connection in connections]
    require_swapped(plan, attentions, "attention", forms.SwappedAttention)
    require_swapped(plan, [network], "blocks", forms.SwappedFeedForward)
    require_swapped(plan, norms, "norm")
    confirm(
        module,
        plan,
        {
            original_class(module): (naive.DecoderLayer if decodes else naive.EncoderLayer, {}),
            **{original_class(each): (naive.SublayerConnection, {}) for each in connections},
        },
        lambda: _block_cases(module, decodes),
        stand_ins=[*attentions, network, *norms],
    )
    return change_into(
        forms.SwappedLayer,
        "fused dropout + residual + norm",
        module,
        4 if decodes else 2,
        connections=tuple(confirmed(connection) for connection in connections),
    )


def examine_stack(module: nn.Module, plan: Plan) -> Change | None:
    """An encoder or decoder: swapped `layers`, then a `norm`."""
    layers = module._modules.get("layers")
    if type(layers) is not nn.ModuleList or not has_children(module, "norm"):
        return None
    if not any(has_children(layer, "feed_forward", "sublayer") for layer in layers):
        return None
    require_members(module, "layers", "norm")
    norm = module.get_submodule("norm")
    require_swapped(plan, layers, "blocks", forms.SwappedLayer)
    require_swapped(plan, [norm], "norm")
    decodes = has_children(layers[0], "src_attn")
    if any(has_children(layer, "src_attn") != decodes for layer in layers):
        raise LeftAlone("it mixes encoder and decoder layers")
    confirm(
        module,
        plan,
        {original_class(module): (naive.Decoder if decodes else naive.Encoder, {})},
        lambda: _block_cases(layers[0], decodes),
        stand_ins=[*layers, norm],
    )
    return change_into(forms.SwappedStack, "fused across layers", module, 4 if decodes else 2)


def _block_cases(layer: nn.Module, decodes: bool) -> Cases:
    features = width(layer.get_submodule("feed_forward.w_1"))
    x, memory = randn(2, 5, features), randn(2, 7, features)
    if not decodes:
        return {"a mask": (x, _mask(2, 5, 5)), "no mask": (x, None)}
    return {
        "masks": (x, memory, _mask(2, 1, 7), _mask(2, 5, 5)),
        "no masks": (x, memory, None, None),
    }
