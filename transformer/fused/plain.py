"""The condition for running a whole reference model through the fused wiring."""

import collections
import inspect
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import nn

from fusedformer.kernels.runtime.torch_compat import has_hooks, own_children, own_parameters
from fusedformer.transformer.fused import gpt as gpt_wiring
from fusedformer.transformer.fused.guard import ROOT, Guard, is_stock
from fusedformer.transformer.fused.linears import is_plain_tensor
from fusedformer.transformer.models import encoder_decoder, gpt, positions
from fusedformer.transformer.modules.rotary import RotaryEmbedding

_SOURCES = (encoder_decoder, gpt, positions)
_TORCH_PARTS = (nn.Dropout, nn.Embedding, nn.LayerNorm, nn.Linear, nn.ReLU, nn.Sequential)


def _defined_in(owner: type | ModuleType, test: Callable[[Any], bool]) -> dict[str, Any]:
    return {name: value for name, value in vars(owner).items() if test(value)}


_OWN_CLASSES = {
    cls
    for source in _SOURCES
    for cls in _defined_in(source, inspect.isclass).values()
    if issubclass(cls, nn.Module)
} | {RotaryEmbedding}
# The wiring is written after these, so they are known by identity.
_OWN_CODE = {owner: _defined_in(owner, inspect.isfunction) for owner in (*_SOURCES, *_OWN_CLASSES)}
_guards: collections.deque[Callable[[nn.Module], Any]] = collections.deque(maxlen=4)


def require_plain(model: nn.Module, expected: type[nn.Module]) -> None:
    """Raise unless reading `model`'s weights, in place of calling its modules, loses nothing.

    Call it on every use. While nothing has changed, it only runs a guard.
    """
    if not isinstance(model, expected):
        raise TypeError(
            f"Expected fusedformer.transformer.{expected.__name__}, got {type(model).__name__}. "
            "For a pasted copy of the model, load its state dict into ours."
        )
    if not any(guard(model) for guard in tuple(_guards)):
        guard = Guard()
        _require_own_code(guard)
        _require_module(guard, ROOT, "", model)
        _guards.appendleft(guard.compile("True", hooked="None"))
    if isinstance(model, gpt.GPT):
        for index, block in enumerate(model.blocks):
            heads = gpt_wiring.heads_of(own_children(block)["sa"])
            if not gpt_wiring.are_alike(heads) or len({head.scale for head in heads}) > 1:
                raise _edited(f"the heads of blocks.{index}.sa differ from one another")
            if not torch.compiler.is_compiling() and not gpt_wiring.are_causal(heads):
                raise _edited(f"a `tril` in blocks.{index}.sa is not a lower triangle")


def _edited(problem: str) -> ValueError:
    return ValueError(
        f"Expected the reference model as it was built, but {problem}, which this path would "
        "skip. Undo that, or use swap(model) and the model's forward."
    )


def _require_own_code(guard: Guard) -> None:
    for owner, functions in _OWN_CODE.items():
        for name, function in functions.items():
            if not name.startswith("__") and guard.keep(owner, name) is not function:
                raise _edited(f"{owner.__name__}.{name} is patched")
    for cls in _TORCH_PARTS:
        if not is_stock(guard.keep(cls, "forward"), f"{cls.__name__}.forward"):
            raise _edited(f"nn.{cls.__name__}.forward is patched")


def _require_module(guard: Guard, variable: str, path: str, module: nn.Module) -> None:
    cls, name = guard.skip_call(variable, module), path or "the model"
    if cls not in (*_OWN_CLASSES, *_TORCH_PARTS, nn.ModuleList):
        raise _edited(f"{name} is a {cls.__name__}")
    if has_hooks(module):
        raise _edited(f"{name} has a hook")
    for method in sorted(_OWN_CODE.get(cls, {}).keys() - {"__init__", "forward"}):
        guard.require(f"{method!r} not in {variable}.__dict__")
        if method in vars(module):
            raise _edited(f"{name} has its own `{method}`")
    for key, parameter in own_parameters(module).items():
        found = guard.member(variable, own_parameters, key)
        guard.require_same(guard.apply(type, found), type(parameter))
        if not is_plain_tensor(parameter):
            raise _edited(f"{name} is sharded or quantised")
    children = own_children(module)
    guard.require(f"len({guard.apply(own_children, variable)}) == {len(children)}")
    for key, child in children.items():
        found = guard.member(variable, own_children, key)
        if child is None:
            guard.require_same(found, None)
        else:
            _require_module(guard, found, f"{path}.{key}".lstrip("."), child)
