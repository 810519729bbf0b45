"""Switch one model's attention, although other models may share its config objects."""

import copy
import functools
from dataclasses import dataclass
from typing import Any

from torch import nn
from transformers import PreTrainedConfig

from fusedformer.transformer.swap.huggingface.interface import ADDITIVE_NAME, NAME
from fusedformer.transformer.swap.plan import on_unswap, pending_undos

_IMPLEMENTATION = "_attn_implementation_internal"


@dataclass
class _Loan:
    """A config, and the copy that the swapped model holds in its place."""

    original: PreTrainedConfig
    private: PreTrainedConfig
    at_swap: dict[str, Any]

    def settle(self) -> None:
        """Switch back, and carry over what was changed since the swap."""
        current = vars(self.private)
        # Modules outside the part that is unswapped still make their masks by this copy.
        if current.get(_IMPLEMENTATION) in (NAME, ADDITIVE_NAME):
            current[_IMPLEMENTATION] = self.at_swap.get(_IMPLEMENTATION)
        for name, value in current.items():
            if name not in self.at_swap or self.at_swap[name] is not value:
                vars(self.original)[name] = self.at_swap[name] = value


def _give_back(name: str, loan: _Loan, module: nn.Module) -> None:
    loan.settle()
    if vars(module).get(name) is loan.private:
        vars(module)[name] = loan.original


def make_configs_private(model: nn.Module) -> None:
    """Give the model copies of its configs, linked to each other as the originals are."""
    loans: dict[int, _Loan] = {}
    for module in model.modules():
        for undo in pending_undos(module):
            if isinstance(undo, functools.partial) and undo.func is _give_back:
                loans[id(undo.args[1].private)] = undo.args[1]

    def borrow(config: PreTrainedConfig) -> _Loan:
        if id(config) not in loans:
            private = copy.copy(config)
            for name, value in vars(config).items():
                if isinstance(value, PreTrainedConfig):
                    vars(private)[name] = borrow(value).private
            loans[id(config)] = _Loan(config, private, dict(vars(private)))
        return loans[id(config)]

    for module in model.modules():
        for name, value in list(vars(module).items()):
            if isinstance(value, PreTrainedConfig) and (loan := borrow(value)).private is not value:
                vars(module)[name] = loan.private
                on_unswap(module, functools.partial(_give_back, name, loan))


def implementation_of(module: nn.Module) -> str:
    """The attention that this module's config selects."""
    return getattr(module.config, "_attn_implementation", None) or "eager"


def set_implementation(module: nn.Module, name: str) -> None:
    """Set this module's config alone: the public setter would also force its sub-configs."""
    vars(module.config)[_IMPLEMENTATION] = name
