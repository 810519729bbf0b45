"""Compare code with a formula."""

import inspect
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from fusedformer.transformer.fused.guard import ROOT, Guard, original_class
from fusedformer.transformer.swap.reader.objects import StandIn, World, real_of
from fusedformer.transformer.swap.reader.symbols import Symbol, exprs_of, samples_of, symbols_in
from fusedformer.transformer.swap.report import LeftAlone

Form = TypeVar("Form")
Case = Sequence[Any]

# Code that takes any number of leading axes is read once for each rank up to this.
MAX_RANK = 6
_TOLERANCE = 1e-5


class _Outcome(NamedTuple):
    """What code returns and does on each path, and a sample of its result."""

    paths: frozenset[Hashable]
    samples: list[Any]


class Reader(World):
    """Reads one module or function, which `root` stands for and the guard has in `variable`.

    Attributes:
        parameters: The names of the arguments that `forward` was read with.
    """

    def __init__(self, subject: Any, guard: Guard, variable: str = ROOT) -> None:
        super().__init__(guard)
        self.subject = subject
        self.root: Any = self.see(variable, subject)
        self.parameters: tuple[str, ...] | None = None

    def forward(self, inputs: int) -> Any:
        """The module's `forward`, for calls with its first so many arguments."""
        cls = original_class(self.subject)
        bound = self.bind(cls, "forward", self.root)
        parameters = list(inspect.signature(cls.forward).parameters.values())[1 : inputs + 1]
        if len(parameters) < inputs or not all(map(_is_ordinary, parameters)):
            raise LeftAlone("its `forward` takes other arguments")
        self.parameters = tuple(each.name for each in parameters)
        return bound

    def of_any_rank(self, name: str, *trailing: Any) -> list[Symbol]:
        """Tensors of each rank that end in the sizes `trailing`."""
        leading = [self.trace.size(f"axis {i}", 3 - min(i, 2)) for i in range(MAX_RANK)]
        ranks = range(MAX_RANK - len(trailing), -1, -1)
        return [self.trace.tensor(name, *leading[:rank], *trailing) for rank in ranks]

    def find(
        self, code: Callable[..., Any], cases: Iterable[Case], forms: Iterable[Form], what: str
    ) -> Form:
        """The first of `forms` whose `formula` is `code`, in each case and on every path.

        `forms` is consumed once the first case has been read, so a generator can draw on what the
        code has called and read. `what` completes the reason "it does not compute ...".
        """
        first, *others = cases
        expected = self._outcome(code, first)
        found = next((form for form in forms if self._gives(form, first, expected)), None)
        if found is None or not all(self.computes(code, case, found) for case in others):
            branches = " on every branch" if len(expected.paths) > 1 or found is not None else ""
            raise LeftAlone(f"it does not compute {what}{branches}")
        return found

    def computes(self, code: Callable[..., Any], case: Case, form: Any) -> bool:
        """Whether `code` is the formula of `form`, for these arguments."""
        return self._gives(form, case, self._outcome(code, case))

    def _gives(self, form: Any, case: Case, expected: _Outcome) -> bool:
        try:
            actual = self._outcome(form.formula, case)
        except LeftAlone:
            return False
        if actual.paths != expected.paths:
            return False
        # The second opinion: PyTorch itself has run both on the same random numbers.
        if not all(map(_agree, actual.samples, expected.samples)):
            raise LeftAlone("it reads as the formula, but gives other numbers")
        return True

    def _outcome(self, code: Callable[..., Any], case: Case) -> _Outcome:
        results: dict[Hashable, Any] = {}
        pending: list[tuple[bool, ...]] = [()]
        while pending:
            answers = pending.pop()
            self.trace.start(answers)
            result = _run(code, case)
            decisions = self.trace.decisions
            effects = frozenset(self.trace.effects.items())
            results[frozenset(decisions.items())] = type(result), exprs_of(result), effects
            given = tuple(decisions.values())
            pending += [(*given[:index], True) for index in range(len(answers), len(given))]
            if not answers:
                samples = list(samples_of(symbols_in(result)))
        # Branches that all end alike are no branches. Others have to be the formula's own.
        alike = len(set(results.values())) == 1
        return _Outcome(frozenset(results.values() if alike else results.items()), samples)

    def source_of(self, form: Any) -> str:
        """Python that rebuilds `form` in the guard, from the real objects as they are then."""
        if type(form) is StandIn or type(form) is Symbol or not isinstance(form, tuple):
            return self.variable_of(form)
        fields = "".join(f"{self.source_of(field)}, " for field in form)
        return (
            f"({fields})" if type(form) is tuple else f"{self.guard.constant(type(form))}({fields})"
        )

    def called_of(self, test: Callable[[nn.Module], bool]) -> list[Any]:
        """The submodules that the code calls and that pass `test`, in the order of the calls."""
        return [child for child in self.called if test(real_of(child))]


def _is_ordinary(parameter: inspect.Parameter) -> bool:
    has_value = parameter.default is not None and parameter.default is not parameter.empty
    return parameter.kind is parameter.POSITIONAL_OR_KEYWORD and not has_value


def _run(code: Callable[..., Any], case: Case) -> Any:
    try:
        return code(*case)
    except LeftAlone:
        raise
    except Exception as error:
        raise LeftAlone(f"it cannot be read: {type(error).__name__}: {error}") from error


def _agree(actual: Any, expected: Any) -> bool:
    if not isinstance(expected, Tensor):
        return bool(actual == expected)
    bound = _TOLERANCE * float(expected.nan_to_num().abs().max())
    return torch.allclose(actual, expected, rtol=0, atol=bound, equal_nan=True)
