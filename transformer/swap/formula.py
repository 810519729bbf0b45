"""Rules that replace a `forward`: a formula and its fused form.

A rule's `read` returns a *form*: a `NamedTuple` of operands, with two methods.

- `formula(*inputs)` is what the module has to compute, in plain PyTorch. It runs on stand-ins.
- `fused(*inputs)` is the same on the kernels. It runs on the real operands, which the guard fetches
  anew for each call. To leave a call to the original code it returns None, or lets an op refuse it.

Reading, guarding, reading again and falling back belong to the classes here.
"""

import functools
import threading
import weakref
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.compiler import is_compiling

from fusedformer.kernels.attention.routing import Backend
from fusedformer.kernels.runtime.backend import uses_kernels
from fusedformer.kernels.runtime.fallback import kernels_serve, left_to_pytorch, warn_fallback
from fusedformer.kernels.runtime.torch_compat import in_fake_mode, in_functorch_transform
from fusedformer.transformer.fused.guard import Guard, original_class
from fusedformer.transformer.swap.plan import Plan, Rule
from fusedformer.transformer.swap.reader.reading import Reader
from fusedformer.transformer.swap.report import LeftAlone

_HOOKED = "a module inside it has a hook"
_UNREAD = "it has changed since it was read; call swap again before compiling it"
_lock = threading.RLock()


class Match:
    """What one reading found. It serves every module of that class for which its guard holds.

    Attributes:
        guard: From a module to its form, to the reason why it has none, or to None if stale.
        parameters: The names of the form's inputs. None if it takes the arguments of `forward`.
    """

    def __init__(self, rule: "ReadingRule", module: nn.Module) -> None:
        self.cls = original_class(module)
        reader = Reader(module, Guard())
        self.label = rule.label
        try:
            form = rule.read(reader)
        except LeftAlone as reason:
            result = hooked = repr(str(reason))
        else:
            self.label = getattr(form, "label", rule.label)
            result, hooked = reader.source_of(form), reader.guard.constant(_HOOKED)
        self.guard = reader.guard.compile(result, hooked)
        self.parameters = reader.parameters

    def __deepcopy__(self, memo: object) -> "Match":
        return self


class ReadingRule(Rule):
    """A rule that relies on a reading of the module, and checks that on each call.

    Attributes:
        label: What the report calls the module, unless its form has a `label`.
    """

    label: str

    def __init__(self) -> None:
        super().__init__()
        self._attribute = f"_swap_{self.part}"
        self._in_use: weakref.WeakSet[Match] = weakref.WeakSet()

    def read(self, reader: Reader) -> Any:
        """The form of `reader.root`. Raises `LeftAlone` if it has none."""
        raise NotImplementedError

    def confirm(self, module: nn.Module, plan: Plan) -> str:
        """The label, for a module that has a form."""
        match = self._match(module)
        plan.once(match, lambda: match)  # Kept alive for `prepare`.
        found = match.guard(module)
        if found is None:
            raise LeftAlone("what it reads changes from one look to the next")
        if isinstance(found, str) and found is not _HOOKED:
            raise LeftAlone(found)
        return match.label

    def prepare(self, module: nn.Module) -> None:
        vars(module)[self._attribute] = self._match(module)

    def members(self, forward: Callable[..., Any], backend: Backend) -> dict[str, Any]:
        return {self._attribute: None}

    def form(self, module: nn.Module) -> Any:
        """The module's form as it is now, or the reason why it has none."""
        match = getattr(module, self._attribute)
        found = None if match is None else match.guard(module)
        if found is None and _can_read():
            self.prepare(module)
            found = getattr(module, self._attribute).guard(module)
        return _UNREAD if found is None else found

    def _match(self, module: nn.Module) -> Match:
        with _lock:
            for match in self._in_use:
                if match.cls is original_class(module) and match.guard(module) is not None:
                    return match
            match = Match(self, module)
            self._in_use.add(match)
            return match


def _can_read() -> bool:
    return not (is_compiling() or in_fake_mode() or in_functorch_transform())


class FormulaRule(ReadingRule):
    """Runs the form's `fused` in place of `forward`.

    Attributes:
        every_device: Whether `fused` also pays where no kernel runs.
        any_tensor: Whether `fused` looks for itself at sharded and nested inputs, and float64.
        compiler_fuses: Whether `torch.compile` does as well with the original code.
    """

    every_device = False
    any_tensor = False
    compiler_fuses = False

    def members(self, forward: Callable[..., Any], backend: Backend) -> dict[str, Any]:
        attribute, every_device = self._attribute, self.every_device
        applies = uses_kernels if self.any_tensor else kernels_serve
        may_leave = self.compiler_fuses

        @functools.wraps(forward)
        def guarded(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            # Each call of a swapped module pays for this, so the usual one stays in this frame.
            x: Any = args[0] if args else next(iter(kwargs.values()), None)
            if not isinstance(x, Tensor):
                fuses = False
            elif applies(x):
                fuses = not (may_leave and is_compiling() and left_to_pytorch(backend))
            else:
                fuses = every_device and not uses_kernels(x)
            if fuses:
                match = getattr(module, attribute)
                form, inputs, options = match and match.guard(module), args, kwargs
                names = match and match.parameters
                if not isinstance(form, tuple) or (names and (kwargs or len(args) != len(names))):
                    form, inputs, options = self._unusual(module, x, args, kwargs)
                try:
                    if form is not None and (out := form.fused(*inputs, **options)) is not None:
                        return out
                except (ValueError, TypeError):  # The original may broadcast, or has its own error.
                    self.warn(x, "the kernels do not take these arguments")
            return forward(module, *args, **kwargs)

        added = {"forward": guarded, "_swap_form": staticmethod(self.form)}
        return super().members(forward, backend) | added

    def _unusual(
        self, module: nn.Module, x: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Any, tuple[Any, ...], dict[str, Any]]:
        """The form or None, and the arguments for it."""
        form = self.form(module)
        if isinstance(form, str):
            # Hooks are everyday, and the original code of a block still calls swapped modules.
            if form is not _HOOKED or self.part != "blocks":
                self.warn(x, form)
            return None, args, kwargs
        names = getattr(module, self._attribute).parameters
        if names is None:
            return form, args, kwargs
        by_name = names[len(args) :]
        if len(args) > len(names) or any(name not in by_name for name in kwargs):
            self.warn(x, "it was given an argument that it was not read with")
            return None, args, kwargs
        return form, (*args, *[kwargs.get(name) for name in by_name]), {}

    def warn(self, x: Tensor, reason: str) -> None:
        """Say that a call on `x` runs the original code."""
        if uses_kernels(x):
            warn_fallback(f"swapped {self.label}: {reason}")
