"""Rules for modules that call `F.scaled_dot_product_attention`, and for all other attention."""

import functools
import re
from types import FunctionType, ModuleType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fusedformer.kernels.attention.sdpa import scaled_dot_product_attention
from fusedformer.kernels.runtime.backend import uses_kernels
from fusedformer.kernels.runtime.fallback import kernels_serve
from fusedformer.transformer.modules.sharded import on_shards, splits_heads
from fusedformer.transformer.swap.code import instructions_of, methods_of, names_in, undecorated
from fusedformer.transformer.swap.mechanism import original_class
from fusedformer.transformer.swap.plan import Change, LeftAlone, Plan
from fusedformer.transformer.swap.probe import attributes
from fusedformer.transformer.swap.rebind import Rebinding, rebound_methods

_SDPA = "scaled_dot_product_attention"
_TORCH_SDPA = torch._C._nn.scaled_dot_product_attention


def _redirected(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    *args: Any,
    **kwargs: Any,
) -> Tensor:
    if uses_kernels(query) and splits_heads(query, key, value):

        def on_shard(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
            return scaled_dot_product_attention(q, k, v, mask, *args, **kwargs)

        return on_shards(on_shard, query, key, value, attn_mask)
    if kernels_serve(query, key, value, attn_mask):
        return scaled_dot_product_attention(query, key, value, attn_mask, *args, **kwargs)
    return F.scaled_dot_product_attention(query, key, value, attn_mask, *args, **kwargs)


def _view_of(real: ModuleType, **replaced: object) -> ModuleType:
    """A module that is `real` in all but the replaced attributes."""
    view = ModuleType(f"{__name__}.{real.__name__}")
    vars(view).update(replaced, __getattr__=functools.partial(getattr, real))
    return view


_F = _view_of(F, scaled_dot_product_attention=_redirected)
_NN = _view_of(nn, functional=_F)
_TORCH = _view_of(torch, nn=_NN)


class CallsFusedSdpa(Rebinding):
    """The class's own code, in which torch's function is ours."""

    @classmethod
    def _substitute(cls, function: FunctionType, name: str, value: Any) -> Any:
        if value is _TORCH_SDPA:
            return _redirected
        if isinstance(value, ModuleType) and _looks_up_sdpa(function):
            for real, view in ((F, _F), (nn, _NN), (torch, _TORCH)):
                if value is real:
                    return view
        return value


def _looks_up_sdpa(function: FunctionType) -> bool:
    return _SDPA in names_in(function) and any(
        i.argval == _SDPA and i.opname in ("LOAD_ATTR", "LOAD_METHOD")
        for i in instructions_of(function)
    )


def examine_caller(module: nn.Module, plan: Plan) -> Change | None:
    """Redirect the call, if that changes nothing else."""
    if (module, "attention") in plan.reasons:
        return None
    cls = original_class(module)
    names = plan.once(("sdpa", cls), lambda: _names_around_call(cls))
    if names is None:
        return None
    for name, value in attributes(module).items():
        if value is False and name in names and re.search("flash|fused|sdpa", name):
            raise LeftAlone(f"its `{name}` is False, so it does not call {_SDPA}; set it to True")
    implementation = getattr(getattr(module, "config", None), "_attn_implementation", "sdpa")
    if "_attn_implementation" in names and implementation != "sdpa":
        raise LeftAlone(f"it is set to {implementation!r} attention; load it with 'sdpa'")
    return Change(f"attention (its {_SDPA} call)", CallsFusedSdpa)


def _names_around_call(cls: type[nn.Module]) -> set[str] | None:
    """Everything that the class's methods name, or None if they do not call torch's function."""
    callers: list[FunctionType] = []
    if not rebound_methods(cls, _spy(callers)):
        return None
    names = {
        name for function in (*methods_of(cls).values(), *callers) for name in names_in(function)
    }
    if names & {"sdpa_kernel", "sdp_kernel"}:
        raise LeftAlone("it chooses one of PyTorch's attention backends itself")
    for function in callers:
        if any(
            i.opname == "IMPORT_NAME" and "torch" in i.argval for i in instructions_of(function)
        ):
            raise LeftAlone(f"`{function.__name__}` imports torch locally; import it at the top")
    return names


def _spy(callers: list[FunctionType]) -> Any:
    def substitute(function: FunctionType, name: str, value: Any) -> Any:
        new = CallsFusedSdpa._substitute(function, name, value)
        if new is not value:
            callers.append(function)
        return new

    return substitute


def examine_other_attention(module: nn.Module, plan: Plan) -> Change | None:
    """Report the attention that no rule has taken or refused. Runs last."""
    cls = original_class(module)
    reason = plan.once(("other attention", cls), lambda: _why_out_of_reach(cls))
    if any(value is _TORCH_SDPA for value in attributes(module).values()):
        reason = f"it keeps {_SDPA} in an attribute; call it as F.{_SDPA}"
    if reason is None or plan.change_for(module, "attention"):
        return None
    for inner in module.modules():
        key = (inner, "attention")
        if key in plan.reasons or key in plan.covered or plan.change_for(inner, "attention"):
            return None
    raise LeftAlone(reason)


def _why_out_of_reach(cls: type[nn.Module]) -> str | None:
    forwards = [vars(base).get("forward") for base in cls.__mro__]
    functions = [*methods_of(cls).values(), *(f for f in forwards if isinstance(f, FunctionType))]
    functions = [
        f for f in functions if not f.__module__.startswith(("torch.", "transformers.gen"))
    ]
    names = {name for function in functions for name in names_in(function)}
    if _SDPA in names:
        return f"its {_SDPA} call cannot be redirected: it is in a parent's method, or not torch's"
    named = re.search("(Attention|Attn)(?![a-z])", cls.__name__)
    if named or ("softmax" in names and sum(map(_products_in, functions)) >= 2):
        return f"it computes attention in its own code; have it call F.{_SDPA}"
    return None


def _products_in(function: FunctionType) -> int:
    return sum(
        instruction.argrepr == "@" or instruction.argval in ("matmul", "bmm", "baddbmm", "einsum")
        for layer in undecorated(function)
        for instruction in instructions_of(layer)
    )
