"""Values as polynomials over atoms, where an atom is an input or the result of any other op."""

import functools
import itertools
import operator
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple, TypeAlias

from fusedformer.transformer.swap.report import LeftAlone

Size: TypeAlias = "int | Expr"
# None for whatever is not known to be a tensor of some shape. Numbers have the shape ().
Shape: TypeAlias = "tuple[Size, ...] | None"
Product: TypeAlias = "frozenset[tuple[Atom, float]]"


class Atom(NamedTuple):
    """`op(*operands)`, about which the algebra knows nothing more."""

    op: str
    operands: tuple[Any, ...]


class Expr:
    """A sum of products of powers of atoms."""

    def __init__(self, terms: Mapping[Product, float], shape: Shape) -> None:
        self.terms = {product: factor for product, factor in terms.items() if factor}
        self.shape = shape
        # To fp32's digits, so that `x / sqrt(8)` equals `x * 8**-0.5`.
        self._key = frozenset((product, f"{factor:.7g}") for product, factor in self.terms.items())

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Expr) and self._key == other._key and self.shape == other.shape

    @property
    def dims(self) -> tuple[Size, ...]:
        """The shape, for an op that cannot do without it."""
        if self.shape is None:
            raise LeftAlone("it depends on the shape of a submodule's result")
        return self.shape

    def operands_of(self, op: str) -> tuple[Any, ...] | None:
        """The operands, if this is just one `op`."""
        if list(self.terms.values()) != [1]:
            return None
        (product,) = self.terms
        powers = list(product)
        is_op = len(powers) == 1 and powers[0][1] == 1 and powers[0][0].op == op
        return powers[0][0].operands if is_op else None

    def split_factor(self) -> tuple[float, "Expr"]:
        """A number and the rest, for ops through which a number can be moved."""
        if len(self.terms) != 1:
            return 1, self
        ((product, factor),) = self.terms.items()
        return factor, Expr({product: 1}, self.shape)

    def __add__(self, other: Any) -> Any:
        other = _lift(other)
        return _sum([*self.terms.items(), *other.terms.items()], broadcast(self, other))

    def __mul__(self, other: Any) -> Any:
        other = _lift(other)
        shape = broadcast(self, other)
        if shape != () and not other.terms:
            raise LeftAlone("it multiplies by zero")
        pairs = itertools.product(self.terms.items(), other.terms.items())
        return _sum([(_times(p, q, shape), f * g) for (p, f), (q, g) in pairs], shape)

    def __pow__(self, exponent: float) -> Any:
        if exponent in (1, 2, 3):
            return functools.reduce(operator.mul, [self] * int(exponent))
        if exponent == -1 and len(self.terms) == 1:
            ((product, factor),) = self.terms.items()
            inverse = frozenset((each, -power) for each, power in product)
            return Expr({inverse: 1 / factor}, self.shape)
        # Kept as a whole, since sqrt(x * x) is not x.
        return Expr({frozenset({(Atom("group", (self,)), float(exponent))}): 1}, self.shape)

    def __floordiv__(self, divisor: int) -> Any:
        """Exact for a size such as `2 * pairs + 1`."""
        if self.shape != () or any(f % divisor for product, f in self.terms.items() if product):
            return atom("//", self, divisor, shape=self.shape)
        return _sum([(product, f // divisor) for product, f in self.terms.items()], ())

    def __neg__(self) -> Any:
        return self * -1

    def __sub__(self, other: Any) -> Any:
        return self + -other

    def __rsub__(self, other: Any) -> Any:
        return -self + other

    def __truediv__(self, other: Any) -> Any:
        return self * other**-1

    def __rtruediv__(self, other: Any) -> Any:
        return self**-1 * other

    __radd__ = __add__
    __rmul__ = __mul__


def atom(op: str, *operands: Hashable, shape: Shape = ()) -> Expr:
    """The polynomial that is one atom."""
    return Expr({frozenset({(Atom(op, operands), 1)}): 1}, shape)


def broadcast(a: Expr, b: Expr) -> Shape:
    """The shape of an elementwise result."""
    if a.shape is None or b.shape is None:
        return None
    pairs = itertools.zip_longest(reversed(a.shape), reversed(b.shape), fillvalue=1)
    return tuple(reversed([right if left == 1 else left for left, right in pairs]))


def never_negative(size: Size) -> bool:
    """Whether `size` is a sum of the inputs' sizes, none of which is subtracted."""
    return all(
        factor > 0 and all(each.op == "size" for each, _ in product)
        for product, factor in _lift(size).terms.items()
    )


def _lift(value: Any) -> Expr:
    if isinstance(value, Expr):
        return value
    if not isinstance(value, int | float):
        raise LeftAlone(f"it computes with a {type(value).__name__}")
    return Expr({frozenset(): value}, ())


# Tensors cancel over the reals only. Code that writes `(x + big) - big` wants the rounding.
_CANCELS = "terms of it cancel, which rounding would not do"


def _sum(terms: list[tuple[Product, float]], shape: Shape) -> Any:
    """An `Expr`, or a plain number where nothing else is left."""
    total: dict[Product, float] = {}
    for product, factor in terms:
        if shape != () and total.get(product, 0) * factor < 0:
            raise LeftAlone(_CANCELS)
        total[product] = total.get(product, 0) + factor
    result = Expr(total, shape)
    if shape != () or any(result.terms):
        return result
    number = total.get(frozenset(), 0)
    return int(number) if float(number).is_integer() else number


def _times(left: Product, right: Product, shape: Shape) -> Product:
    powers = dict(left)
    for each, power in right:
        if shape != () and powers.get(each, 0) * power < 0:
            raise LeftAlone(_CANCELS)
        powers[each] = powers.get(each, 0) + power
    return frozenset((each, power) for each, power in powers.items() if power)
