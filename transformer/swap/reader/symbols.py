"""Stand-ins for tensors, and for sizes, dtypes and devices that differ from call to call."""

import functools
import operator
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from fusedformer.transformer.swap.reader.algebra import Expr, Shape, atom
from fusedformer.transformer.swap.reader.operations import ALIASING, COMPUTING, MEANINGS
from fusedformer.transformer.swap.report import LeftAlone

_MOST_BRANCHES = 8
_EXACT = torch.float64  # Autocast and the matmul precision leave it alone.


class Trace:
    """What one run of some code has decided and done.

    Attributes:
        decisions: The answer that each open question got.
        effects: Calls that count even if their results go unused: they have hooks or draw numbers.
        stored: The attributes that the code has assigned.
        numbers: The plain numbers that it has computed with, over all runs.
        ignores_rounding: Whether a cast to fp32, or to an operand's dtype, counts for nothing.
    """

    def __init__(self) -> None:
        self.numbers: dict[float, None] = {}
        self.ignores_rounding = False
        self._generator = torch.Generator().manual_seed(0)
        self.start(())

    def start(self, answers: tuple[bool, ...]) -> None:
        """Begin a run whose first questions get `answers`, and the others False."""
        self._answers = answers
        self.decisions: dict[Hashable, bool] = {}
        self.effects: Counter[Expr] = Counter()
        self.stored: dict[tuple[str, str], Any] = {}

    def decide(self, *question: Hashable) -> bool:
        """The answer, on this run, to something that a later call may answer either way."""
        if question not in self.decisions:
            asked = len(self.decisions)
            if asked == _MOST_BRANCHES:
                raise LeftAlone("it has too many branches")
            self.decisions[question] = asked < len(self._answers) and self._answers[asked]
        return self.decisions[question]

    def effect(self, call: Expr) -> Expr:
        """Record `call`. Two dropouts of one tensor are two values."""
        self.effects[call] += 1
        return atom("effect", call, self.effects[call], shape=call.shape)

    def size(self, name: str, sample: int) -> "Symbol":
        """A size that may have any value."""
        return Symbol(self, atom("size", name), sample)

    def number(self, name: str, sample: float) -> "Symbol":
        """A float that may have any value."""
        return Symbol(self, atom("number", name), sample)

    def tensor(self, name: str, *shape: Any) -> "Symbol":
        """A tensor that may have any values."""
        sizes = samples_of(shape)
        # Overlapping rows, so that the sample of a large matrix takes no memory.
        values = torch.randn(sum(sizes) + 1, generator=self._generator, dtype=_EXACT, device="cpu")
        sample = values.as_strided(sizes, [1] * len(sizes))
        return Symbol(self, atom("tensor", name, shape=exprs_of(shape)), sample)


class _Maximum(NamedTuple):
    values: "Symbol"


def _refuse(reason: str) -> Callable[..., NoReturn]:
    def refuse(*_: Any) -> NoReturn:
        raise LeftAlone(reason)

    return refuse


def _operator(name: str, reflected: bool = False, in_place: bool = False) -> Callable[..., Any]:
    def method(self: "Symbol", *others: Any) -> Any:
        operands = (*others, self) if reflected else (self, *others)
        overwrites = in_place and isinstance(self._sample, Tensor)
        return apply(getattr(operator, name), *operands, inplace=overwrites)

    return method


class Symbol:
    """A value as a polynomial, and beside it what PyTorch made of one random sample."""

    def __init__(self, trace: Trace, expr: Expr, sample: Any, unshared: bool = False) -> None:
        vars(self).update(_trace=trace, _expr=expr, _sample=sample, _unshared=unshared)

    @property
    def shape(self) -> Any:
        return self.size()

    @property
    def ndim(self) -> Any:
        return self.dim()

    @property
    def mT(self) -> Any:  # noqa: N802
        return self.transpose(-2, -1)

    def __getattr__(self, name: str) -> Any:
        is_tensor = isinstance(self._sample, Tensor)
        if name in ("dtype", "device") or (name == "type" and not is_tensor):
            return Symbol(self._trace, atom(name, self._expr), getattr(self._sample, name))
        if name in ("is_cuda", "requires_grad"):
            return self._trace.decide(name, self._expr)
        if name.removesuffix("_") not in MEANINGS or not is_tensor:
            raise LeftAlone(f"it uses a tensor's `{name}`")
        method = getattr(Tensor, name.removesuffix("_"))
        return functools.partial(apply, method, self, inplace=name.endswith("_"))

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any, kwargs: Any = None) -> Any:
        """Formulas call PyTorch itself."""
        given = {name: value for name, value in (kwargs or {}).items() if name != "_stacklevel"}
        return apply(function, *args, **given)

    def __eq__(self, other: object) -> Any:
        if isinstance(self._sample, Tensor):
            return apply(operator.eq, self, other)
        sides = frozenset(exprs_of((self, other)))
        return len(sides) == 1 or self._trace.decide("==", sides)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __lt__(self, other: object) -> bool:
        return self._is_less(self, other)

    def __gt__(self, other: object) -> bool:
        return self._is_less(other, self)

    def __le__(self, other: object) -> bool:
        return not self._is_less(other, self)

    def __ge__(self, other: object) -> bool:
        return not self._is_less(self, other)

    def _is_less(self, *sides: object) -> bool:
        if any(isinstance(sample, Tensor) for sample in samples_of(sides)):
            raise LeftAlone("it compares the values of tensors")
        left, right = exprs_of(sides)
        return bool(left != right) and self._trace.decide("<", left, right)

    def __bool__(self) -> bool:
        if isinstance(self._sample, Tensor):
            raise LeftAlone("it branches on the values of a tensor")
        return bool(self != 0)

    def __iter__(self) -> Iterator["Symbol"]:
        if self._expr.shape is not None:
            raise LeftAlone("it loops over a tensor")
        return iter((self[0], self[1]))  # What attention returns: its output and its weights.

    __add__, __radd__ = _operator("add"), _operator("add", reflected=True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", reflected=True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", reflected=True)
    __truediv__, __rtruediv__ = _operator("truediv"), _operator("truediv", reflected=True)
    __iadd__, __isub__ = _operator("add", in_place=True), _operator("sub", in_place=True)
    __imul__, __itruediv__ = _operator("mul", in_place=True), _operator("truediv", in_place=True)
    __pow__, __ipow__ = _operator("pow"), _operator("pow", in_place=True)
    __floordiv__, __matmul__ = _operator("floordiv"), _operator("matmul")
    __neg__, __getitem__ = _operator("neg"), _operator("getitem")
    __setattr__ = __setitem__ = _refuse("it writes into a tensor")
    __hash__ = __repr__ = __format__ = __index__ = __len__ = _refuse("it inspects a tensor or size")


def _mapped(value: Any, part: Callable[[Symbol], Any]) -> Any:
    if isinstance(value, Symbol):
        return part(value)
    if type(value) in (tuple, list, torch.Size):
        return tuple(_mapped(each, part) for each in value)
    if type(value) is slice:
        return slice(*_mapped((value.start, value.stop, value.step), part))
    if not is_plain(value):
        raise LeftAlone("it hands a module or a function to other code")
    return value


def is_plain(value: object) -> bool:
    """Whether `value` is an immutable constant, which needs no stand-in."""
    return type(value) in (bool, int, float, str, type(None), type(...), torch.dtype, torch.device)


def exprs_of(value: Any) -> Any:
    """`value`, with polynomials for its symbols."""
    return _mapped(value, lambda symbol: symbol._expr)


def samples_of(value: Any) -> Any:
    """`value`, with samples for its symbols."""
    return _mapped(value, lambda symbol: symbol._sample)


def symbols_in(value: Any) -> list[Symbol]:
    """The symbols in `value`, in order."""
    found: list[Symbol] = []
    _mapped(value, found.append)
    return found


def apply(function: Any, /, *args: Any, inplace: bool = False, **kwargs: Any) -> Any:
    """Call one of PyTorch's functions, or one of Python's operators, on symbols."""
    name = function.__name__
    operands = symbols_in((args, list(kwargs.values())))
    if name not in MEANINGS or not operands:
        raise LeftAlone(f"it calls `{name}`")
    trace = operands[0]._trace
    numbers = [each for each in (*args, *kwargs.values()) if type(each) in (int, float)]
    trace.numbers.update(dict.fromkeys(numbers))

    expr = MEANINGS[name](*exprs_of(args), **{k: exprs_of(v) for k, v in kwargs.items()})
    if name == "dropout":  # Its sample would draw from the user's generator.
        sample = operands[0]._sample
        expr = expr if expr is operands[0]._expr else trace.effect(expr)
    else:
        sample = _sample(function, samples_of(args), {k: samples_of(v) for k, v in kwargs.items()})
    if name in ALIASING:
        _share(operands)
    result = _symbols(trace, expr, sample, unshared=name in COMPUTING)
    if inplace:
        return _overwrite(args[0], result)
    return _Maximum(*result) if name == "max" else result


def _sample(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if function.__name__ == "getitem" and isinstance(args[1], int):
        return args[0]  # One of a submodule's results.
    if function.__name__ == "view":  # Samples overlap in memory.
        function = Tensor.reshape
    if function.__name__ == "view_as_complex":
        args = (args[0].contiguous(),)
    sample = function(*args, **kwargs)
    is_float = isinstance(sample, Tensor) and sample.is_floating_point()
    return sample.to(_EXACT) if is_float else sample


def _symbols(trace: Trace, expr: Any, sample: Any, unshared: bool) -> Any:
    if isinstance(expr, tuple):
        return tuple(_symbols(trace, *pair, unshared) for pair in zip(expr, sample, strict=False))
    if not isinstance(expr, Expr):
        return expr
    cast = expr.operands_of("cast")
    if cast and trace.ignores_rounding and all(map(_only_rounds, cast[1:])):
        expr = cast[0]
    return Symbol(trace, expr, sample, unshared)


def _only_rounds(target: object) -> bool:
    """A cast to fp32 widens, and one to another operand's dtype or device goes back."""
    return isinstance(target, Expr) or target in (torch.float32, torch.float64)


def _overwrite(target: Symbol, result: Symbol) -> Symbol:
    if not target._unshared:
        raise LeftAlone("it works in place on a tensor that others may hold")
    vars(target).update(_expr=result._expr, _sample=result._sample)
    return target


def opaque_call(
    trace: Trace, name: str, operands: tuple[Any, ...], shape: Shape, allocates: bool = False
) -> Symbol:
    """The result of a call that a formula has to make as well, with the same operands."""
    given = [s._sample for s in symbols_in(operands) if isinstance(s._sample, Tensor)]
    if not given:
        raise LeftAlone("it calls a submodule without a tensor")
    sample = given[0] + sum(each.to(_EXACT).mean() for each in given)
    if shape and isinstance(shape[-1], int) and shape[-1] != sample.shape[-1]:
        sample = sample.mean(-1, keepdim=True) + torch.arange(shape[-1], device="cpu")
    expr = trace.effect(atom("call", name, exprs_of(operands), shape=shape))
    _share(symbols_in(operands))
    return Symbol(trace, expr, (sample + sum(name.encode())).sin(), unshared=allocates)


def _share(operands: list[Symbol]) -> None:
    for operand in operands:
        vars(operand)["_unshared"] = False
