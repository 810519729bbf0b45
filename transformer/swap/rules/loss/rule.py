"""The rule for a model that computes its loss from labels, and the one for its head."""

import functools
import inspect
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from fusedformer.kernels.attention.routing import Backend
from fusedformer.kernels.runtime.fallback import warn_fallback
from fusedformer.kernels.runtime.torch_compat import count_hooks
from fusedformer.transformer.fused.guard import original_class
from fusedformer.transformer.swap.formula import ReadingRule
from fusedformer.transformer.swap.mechanism import Swap, apply_swap, swap_of
from fusedformer.transformer.swap.plan import Plan, Rule
from fusedformer.transformer.swap.reader.bytecode import names_in
from fusedformer.transformer.swap.reader.reading import Reader
from fusedformer.transformer.swap.report import LeftAlone
from fusedformer.transformer.swap.rules.loss.flow import require_cross_entropy
from fusedformer.transformer.swap.rules.loss.logits import HeadCall, replace_logits
from fusedformer.transformer.swap.rules.loss.projection import Projection, read_projection

_LABELS = ("labels", "targets")
_LOSSES = {"loss_function", "cross_entropy", "CrossEntropyLoss"}
# At the peak of a step: the log-probabilities, their gradient and the logits', each in fp32.
_BYTES_PER_LOGIT = 12
_FSDP_HOOKS = 2

# Its `call` is the `HeadCall` that this thread is putting off.
_thread = threading.local()


class _DeferringHead(nn.Module):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        call = getattr(_thread, "call", None)
        if call is not None and call.head is self and len(args) == 1 and not kwargs:
            return call.logits(args[0])
        return super().__call__(*args, **kwargs)


class _HeadRule(Rule):
    """Lets a head's call be put off. `LossRule` applies it, also to a head that is set later."""

    name = "loss head"
    part = "loss"
    mixin = _DeferringHead

    def examine(self, module: nn.Module, plan: Plan) -> None:
        return None

    def members(self, forward: Callable[..., Any], backend: Backend) -> dict[str, Any]:
        @functools.wraps(forward)
        def replaceable(*args: Any, in_place_of_forward: Any = None, **kwargs: Any) -> Any:
            if in_place_of_forward is None:
                return forward(*args, **kwargs)
            return in_place_of_forward(args[1])

        return {"forward": replaceable}


_HEAD_RULE = _HeadRule()


class LanguageModel(NamedTuple):
    """A model whose logits are `head`'s, and go only into a cross-entropy and its output."""

    head: nn.Module
    projection: Projection


class LossRule(ReadingRule):
    """In a training call with labels, fuses the head with the loss and returns no logits."""

    name = "loss"
    part = "loss"
    label = "output projection and cross-entropy"

    def examine(self, module: nn.Module, plan: Plan) -> str | None:
        forward: Any = original_class(module).forward
        takes_labels = _labels_parameter(forward) is not None
        if not takes_labels and module is not plan.model:
            return None
        if not names_in(forward) & _LOSSES:
            wraps_model = any(plan.rule_for(each, "loss") for each in module.modules())
            if wraps_model or (module is not plan.model and _find_head(module) is None):
                return None  # It passes its labels on, as PEFT's models do, or ignores them.
        if takes_labels:
            return self.confirm(module, plan)
        if not any(part == "loss" for _, part in plan.reasons):
            raise LeftAlone("it has no loss to fuse: no `forward` takes `labels` or `targets`")
        return None

    def read(self, reader: Reader) -> LanguageModel:
        real_head = _find_head(reader.subject)
        if real_head is None:
            raise LeftAlone("it has no single `lm_head`, or linear layer as wide as its vocabulary")
        path = next(name for name, each in reader.subject.named_modules() if each is real_head)
        head = functools.reduce(getattr, path.split("."), reader.root)
        projection = read_projection(reader, head)
        require_cross_entropy(reader.subject, real_head, reader.guard)
        return LanguageModel(head, projection)

    def prepare(self, module: nn.Module) -> None:
        super().prepare(module)
        form = getattr(module, self._attribute).guard(module)
        if isinstance(form, LanguageModel):
            _let_defer(form.head)

    def notes(self, plan: Plan) -> Iterator[str]:
        trial = Plan(plan.model)
        for module in plan.model.modules():
            if self not in swap_of(module).rules:
                trial.examine(self, module)
        for module in trial.labels:
            classes = self._match(module).guard(module).projection.linear.out_features
            yield (
                f"loss=True would save about {_BYTES_PER_LOGIT * classes / 1024:,.1f} MiB for each "
                "1,024 tokens in training, where the model would then return no logits."
            )

    def members(self, forward: Callable[..., Any], backend: Backend) -> dict[str, Any]:
        position, name = _labels_parameter(forward) or (0, "")

        @functools.wraps(forward)
        def fused(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            labels = args[position] if position < len(args) else kwargs.get(name)
            call = self._head_call(module) if module.training and labels is not None else None
            outer = getattr(_thread, "call", None)
            # A model around this one that has put off the same head may have a loss of its own.
            if call is None or (outer is not None and outer.head is call.head):
                return forward(module, *args, **kwargs)
            _thread.call = call
            try:
                output = forward(module, *args, **kwargs)
            finally:
                _thread.call = outer
            return replace_logits(
                output, lambda logits: None if call.has_loss else logits.compute()
            )

        return super().members(forward, backend) | {"forward": fused}

    def _head_call(self, module: nn.Module) -> HeadCall | None:
        form = self.form(module)
        reason = form if isinstance(form, str) else _obstacle(form.head)
        if reason is not None:
            warn_fallback(f"swapped {self.label}: {reason}")
            return None
        return HeadCall(*form)


def _labels_parameter(forward: Callable[..., Any]) -> tuple[int, str] | None:
    """Where `forward` takes its labels: their position after `self`, and their keyword."""
    names = list(inspect.signature(forward).parameters)[1:]
    return next(((index, name) for index, name in enumerate(names) if name in _LABELS), None)


def _find_head(model: nn.Module) -> nn.Module | None:
    """What Transformers calls the output embeddings, or else the one layer that looks like them."""
    ask = getattr(type(model), "get_output_embeddings", None)
    head = ask and ask(model)
    if isinstance(head, nn.Module) and head in model.modules():
        return head
    tables = [each.num_embeddings for each in model.modules() if isinstance(each, nn.Embedding)]
    vocabulary = max(tables, default=-1)
    named = [each for name, each in model.named_modules() if name.split(".")[-1] == "lm_head"]
    wide = [each for each in model.children() if getattr(each, "out_features", 0) == vocabulary]
    heads = named or wide
    return heads[0] if len(heads) == 1 else None


def _let_defer(head: nn.Module) -> None:
    if not isinstance(head, _DeferringHead):
        rules, backend = swap_of(head)
        apply_swap(head, Swap((*rules, _HEAD_RULE), backend))


def _obstacle(head: nn.Module) -> str | None:
    """Why the call of `head` cannot be put off; None if it can."""
    is_sharded = hasattr(head, "reshard")
    if count_hooks(head) != (_FSDP_HOOKS if is_sharded else 0):
        return "its head has a hook"
    if not torch.compiler.is_compiling():
        _let_defer(head)
    if not isinstance(head, _DeferringHead):
        return "its head is new; call swap again before compiling it"
    return None
