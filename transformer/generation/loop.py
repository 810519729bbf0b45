"""What both generators share: prepared weights, kept state, and the loop over tokens."""

from collections.abc import Callable, Hashable, Sequence
from typing import Generic, TypeVar

import torch
from torch import Tensor, nn

from fusedformer.kernels.runtime.torch_compat import own_buffers, own_parameters
from fusedformer.transformer.fused.linears import Group, PreparedLinears

Choose = Callable[[Tensor], Tensor]
State = TypeVar("State")

# Asking whether all rows have ended waits for the device, so it is asked only this often.
_STEPS_BETWEEN_CHECKS = 16
_KEPT_STATES = 4


class Workspace(Generic[State]):
    """Keeps joined weights, caches and graphs from call to call, as long as they are valid."""

    def __init__(self, model: nn.Module, autocast: torch.dtype | None) -> None:
        self._model, self._autocast = model, autocast
        self._frozen: list[object] = []
        self._linears = PreparedLinears([])
        self._states: dict[Hashable, State] = {}

    def state(
        self, key: Hashable, groups: Sequence[Group], build: Callable[[PreparedLinears], State]
    ) -> State:
        """The state for inputs of the shape `key`, with the model's present weights in it."""
        frozen = [*_frozen_by_graphs(self._model), tuple(groups), torch.is_inference_mode_enabled()]
        if frozen == self._frozen:
            self._linears.refresh()
        else:
            self._states.clear()
            self._linears, self._frozen = PreparedLinears(groups, self._autocast), frozen
        state = self._states.pop(key, None) or build(self._linears)
        self._states[key] = state
        if len(self._states) > _KEPT_STATES:
            del self._states[next(iter(self._states))]
        return state


def _frozen_by_graphs(model: nn.Module) -> list[object]:
    """The addresses of the model's tensors, and its settings, such as a norm's `eps`."""
    frozen: list[object] = []
    for module in model.modules():
        tensors = (*own_parameters(module).values(), *own_buffers(module).values())
        frozen += [(each.data_ptr(), each.dtype) for each in tensors if each is not None]
        frozen += [value for value in vars(module).values() if type(value) in (bool, int, float)]
    return frozen


def check_tokens(name: str, tokens: Tensor, vocabulary: int) -> None:
    """Refuse what is not a batch of token ids. On a GPU this waits once, before the first step."""
    if tokens.dim() != 2 or 0 in tokens.shape or tokens.dtype not in (torch.int32, torch.int64):
        raise ValueError(
            f"Expected {name} to be integer tokens [batch, length], neither of them 0, "
            f"got {tokens.dtype} {list(tokens.shape)}."
        )
    if not tokens.is_meta and ((tokens < 0) | (tokens >= vocabulary)).any():
        raise ValueError(
            f"Expected the tokens of {name} to be from 0 to {vocabulary - 1}, "
            f"got {int(tokens.min())} to {int(tokens.max())}."
        )


def extend(
    start: Tensor,
    max_new_tokens: int,
    following: Callable[[Tensor], Tensor],
    eos: int | None,
    pad: int | None,
) -> Tensor:
    """Append `following(tokens so far)` to `start`, `[B, T]`, until every row has made an `eos`.

    A row's `eos` is followed by `pad`, or by more `eos`. The result ends with the longest row.
    """
    if max_new_tokens < 0:
        raise ValueError(f"Expected max_new_tokens to be 0 or more, got {max_new_tokens}.")
    given = start.size(1)
    tokens = start.new_empty((len(start), given + max_new_tokens), dtype=torch.int64)
    tokens[:, :given] = start
    for made in range(1, max_new_tokens + 1):
        end = given + made
        tokens[:, end - 1 : end] = following(tokens[:, : end - 1])
        due = made % _STEPS_BETWEEN_CHECKS == 0
        if due and eos is not None and (tokens[:, given:end] == eos).any(dim=1).all():
            tokens = tokens[:, :end]
            break
    if eos is None:
        return tokens
    ends = tokens[:, given:] == eos
    after_end = ends.cumsum(dim=1) > ends
    tokens[:, given:].masked_fill_(after_end, eos if pad is None else pad)
    return tokens[:, : given + int((~after_end).sum(dim=1).max())].contiguous()
