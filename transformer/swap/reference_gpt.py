"""Rules for the GPT of "Let's build GPT": ours, or a copy in the user's file."""

from torch import Tensor, nn

from fusedformer.kernels.attention.checks import MAX_HEAD_DIM
from fusedformer.transformer.fused import gpt_modules as forms
from fusedformer.transformer.models import gpt as naive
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
    settings_of,
    width,
)

_PROJECTIONS = ("query", "key", "value")
_LONGEST_PROBE = 1024


def _is_head(module: nn.Module) -> bool:
    return has_children(module, *_PROJECTIONS) and module._buffers.get("tril") is not None


def examine_attention(module: nn.Module, plan: Plan) -> Change | None:
    """A list of single `heads`, then a projection."""
    if _is_head(module):
        raise LeftAlone("a single head is swapped only inside a module with `heads` and `proj`")
    heads = module._modules.get("heads")
    if type(heads) is not nn.ModuleList or not heads or not all(_is_head(head) for head in heads):
        return None
    for head in heads:
        plan.reasons.pop((head, "attention"), None)  # One reason for all of them is enough.
    require_members(module, "heads", "proj", "dropout")
    scales = {_confirm_head(head, plan) for head in heads}
    if len(scales) > 1 or len({_form_of(head) for head in heads}) > 1:
        raise LeftAlone("its heads differ from one another")
    query = heads[0].get_submodule("query")
    confirm(
        module,
        plan,
        {original_class(module): (naive.MultiHeadAttention, {})},
        lambda: {"ordinary inputs": (randn(2, 3, width(query)),)},
        stand_ins=list(heads),
        stand_in_features=width(query, "out_features"),
        linears=[module.get_submodule("proj")],
    )
    return change_into(
        forms.SwappedHeads,
        "fused attention, all heads at once",
        module,
        1,
        covers=heads,
        probed_head=confirmed(heads[0]),
        probed_scale=scales.pop(),
    )


def _form_of(head: nn.Module) -> object:
    rotary = head._modules.get("rotary")
    sizes = tuple(width(head.get_submodule(name), "out_features") for name in _PROJECTIONS)
    tables = None if rotary is None else settings_of(rotary)
    return confirmed(head), sizes, head.get_buffer("tril").shape, tables


def _confirm_head(head: nn.Module, plan: Plan) -> float:
    """Return the factor on the head's scores."""
    require_members(head, *_PROJECTIONS, "tril", "dropout", optional=("rotary",))
    if type(head._modules.get("rotary")) not in (RotaryEmbedding, type(None)):
        raise LeftAlone("the `rotary` of its heads is not fusedformer's RotaryEmbedding")
    linears = [head.get_submodule(name) for name in _PROJECTIONS]
    n_embd, head_size = width(linears[0]), width(linears[0], "out_features")
    if any(width(linear, "out_features") != head_size for linear in linears):
        raise LeftAlone("the queries, keys and values of its heads differ in width")
    if head_size > MAX_HEAD_DIM:
        raise LeftAlone(f"its head dim is {head_size}, and the kernels take up to {MAX_HEAD_DIM}")
    tril = head.get_buffer("tril")
    if tril.is_meta:  # Then `SwappedHeads` checks the values as they are loaded.
        if "tril" in head._non_persistent_buffers_set:
            raise LeftAlone("its `tril` has no values yet; swap once the model is on a device")
    elif not forms.is_causal_table(tril):
        raise LeftAlone("its `tril` is not a lower triangle")

    reasons = []
    for features in (n_embd, head_size):
        claim = {"scale": features**-0.5, "rotary": None}
        try:
            references = {original_class(head): (naive.Head, claim)}
            confirm(head, plan, references, lambda: _head_cases(n_embd, tril), linears=linears)
        except LeftAlone as reason:
            reasons.append(str(reason))
        else:
            return float(features**-0.5)
    raise LeftAlone(f"scaled by n_embd, {reasons[0]}; scaled by head size, {reasons[1]}")


def _head_cases(n_embd: int, tril: Tensor) -> Cases:
    block_size = tril.size(0)
    return {
        "a short context": (randn(3, min(block_size, 7), n_embd),),
        "large scores": (8 * randn(1, min(block_size, 9), n_embd),),
        "a full context": (randn(1, min(block_size, _LONGEST_PROBE), n_embd),),
    }


def examine_feed_forward(module: nn.Module, plan: Plan) -> Change | None:
    """A `net` of Linear, ReLU, Linear and Dropout."""
    net = module._modules.get("net")
    if type(net) is not nn.Sequential or len(net) != 4:
        return None
    widen, activation, narrow, dropout = net
    if type(activation) is not nn.ReLU or type(dropout) is not nn.Dropout:
        return None
    if not hasattr(widen, "in_features"):
        return None
    require_members(module, "net")
    confirm(
        module,
        plan,
        {original_class(module): (naive.FeedForward, {})},
        lambda: {"ordinary inputs": (randn(2, 3, width(widen)),)},
        linears=[widen, narrow],
    )
    return change_into(forms.SwappedFeedForward, "fused bias + ReLU", module, 1)


def examine_block(module: nn.Module, plan: Plan) -> Change | None:
    """A block whose attention, feed-forward network and norms are swapped."""
    names = ("sa", "ffwd", "ln1", "ln2")
    if not has_children(module, *names):
        return None
    require_members(module, *names)
    attention, network, *norms = (module.get_submodule(name) for name in names)
    require_swapped(plan, [attention], "attention", forms.SwappedHeads)
    require_swapped(plan, [network], "blocks", forms.SwappedFeedForward)
    require_swapped(plan, norms, "norm")
    confirm(
        module,
        plan,
        {original_class(module): (naive.Block, {})},
        lambda: {"ordinary inputs": (randn(2, 3, width(attention.get_submodule("proj"))),)},
        stand_ins=[attention, network, *norms],
    )
    return change_into(forms.SwappedBlock, "fused dropout + residual + norm", module, 1)


def examine_blocks(module: nn.Module, plan: Plan) -> Change | None:
    """An `nn.Sequential` of swapped blocks, and nothing else."""
    if original_class(module) is not nn.Sequential or len(module._modules) < 2:
        return None
    changes = [plan.change_for(child, "blocks") for child in module.children()]
    if any(change is None or change.mixin is not forms.SwappedBlock for change in changes):
        return None
    return Change("fused across layers", forms.SwappedBlocks)
