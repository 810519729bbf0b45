"""What code consists of and names, found without running it."""

import contextlib
import dis
import functools
import re
import sys
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any

from fusedformer.transformer.swap.report import LeftAlone

# A later Python may give known instructions another meaning, so nothing is swapped there.
NEWEST_PYTHON = (3, 14)
# Instructions that act on local variables only, or on values through their special methods.
# One that a later Python adds is refused until it is listed.
_HARMLESS = re.compile(
    r"(LOAD|STORE|DELETE)_FAST\w*|LOAD_(CONST|SMALL_INT|COMMON_CONSTANT|GLOBAL|DEREF|CLOSURE)"
    r"|LOAD_(ATTR|METHOD|SUPER_ATTR|ASSERTION_ERROR)|STORE_(ATTR|SUBSCR|DEREF)"
    r"|(BINARY|COMPARE|CONTAINS|IS)_OP|BINARY_(SUBSCR|SLICE)|UNARY_(NEGATIVE|NOT|INVERT)|TO_BOOL"
    r"|BUILD_(TUPLE|LIST|SET|MAP|CONST_KEY_MAP|SLICE|STRING)|LIST_(APPEND|EXTEND|TO_TUPLE)"
    r"|DICT_(MERGE|UPDATE)|MAP_ADD|SET_(ADD|UPDATE)|UNPACK_(SEQUENCE|EX)"
    r"|FORMAT_(VALUE|SIMPLE|WITH_SPEC)|CONVERT_VALUE"
    r"|(POP_)?JUMP_\w+|GET_ITER|FOR_ITER|END_FOR|POP_(TOP|ITER)|COPY|SWAP|NOT_TAKEN"
    r"|PRECALL|KW_NAMES|PUSH_NULL|CALL|CALL_(KW|FUNCTION_EX|INTRINSIC_1)"
    r"|MAKE_(FUNCTION|CELL)|SET_FUNCTION_ATTRIBUTE|COPY_FREE_VARS"
    r"|RETURN_(VALUE|CONST|GENERATOR)|YIELD_VALUE|RAISE_VARARGS|RERAISE|RESUME|NOP|EXTENDED_ARG"
)
ATTRIBUTE = "LOAD_(ATTR|METHOD)"
_CONSTRUCTS = {
    "WITH|LOAD_SPECIAL": "a `with` block",
    "EXC": "a `try` block",
    "IMPORT": "an import",
    "GLOBAL|DEREF": "an assignment to an outer variable",
    "IS_OP": "`is` on something other than None, True or False",
}


def unknown_python() -> str | None:
    """Why no code can be read in this process, if that is so."""
    if sys.version_info[:2] <= NEWEST_PYTHON and sys.implementation.name == "cpython":
        return None
    return "swap reads the bytecode of CPython up to {}.{}".format(*NEWEST_PYTHON)


def require_readable(code: CodeType) -> None:
    """Refuse code that could act, or tell a stand-in from the real thing, behind its back."""
    if opname := _first_unreadable(code):
        known = (text for pattern, text in _CONSTRUCTS.items() if re.search(pattern, opname))
        raise LeftAlone(f"`{code.co_name}` uses {next(known, opname)}")


@functools.lru_cache(maxsize=1024)
def _first_unreadable(outermost: CodeType) -> str | None:
    for code in nested_code(outermost):
        constant = False
        for each in dis.get_instructions(code):
            compares_objects = each.opname == "IS_OP" and (not constant or each.is_jump_target)
            assigns_outer = each.opname == "STORE_DEREF" and each.argval in outermost.co_freevars
            if compares_objects or assigns_outer or not _HARMLESS.fullmatch(each.opname):
                return each.opname
            constant = each.opname == "LOAD_CONST" and isinstance(each.argval, bool | None)
    return None


def nested_code(code: CodeType) -> Iterator[CodeType]:
    """`code`, and that of all that it defines."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested_code(constant)


@functools.lru_cache(maxsize=1024)
def _instructions(code: CodeType) -> list[dis.Instruction]:
    return [each for inner in nested_code(code) for each in dis.get_instructions(inner)]


def operands_in(function: FunctionType, opnames: str) -> set[Any]:
    """What the instructions that match `opnames` name, in `function` and the functions in it."""
    found = [i.argval for i in _instructions(function.__code__) if re.match(opnames, i.opname)]
    return {item for each in found for item in (each if type(each) is tuple else [each])}


def count_products(function: FunctionType) -> int:
    """How many matrix products `function` spells out."""
    return sum(
        each.argrepr == "@" or each.argval in ("matmul", "bmm", "baddbmm", "einsum")
        for layer in undecorated(function)
        for each in _instructions(layer.__code__)
    )


def undecorated(function: Any) -> Iterator[FunctionType]:
    """`function`, then whatever its decorators wrap."""
    while function is not None:
        if isinstance(function, FunctionType):
            yield function
        function = getattr(function, "__wrapped__", None)


def names_in(function: Any) -> set[str]:
    """The globals and attributes that `function` names, under its decorators too."""
    codes = (code for layer in undecorated(function) for code in nested_code(layer.__code__))
    return {name for code in codes for name in code.co_names}


def globals_of(function: FunctionType) -> dict[str, Any]:
    """The globals that `function` itself reads, with their present values."""
    names = operands_in(function, "LOAD_GLOBAL") & function.__globals__.keys()
    return {name: function.__globals__[name] for name in sorted(names)}


def outer_values(function: FunctionType) -> list[Any]:
    """The globals, closure and defaults of `function`."""
    values = [*globals_of(function).values(), *(function.__defaults__ or ())]
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # The cell is empty.
            values.append(cell.cell_contents)
    return [*values, *(function.__kwdefaults__ or {}).values()]


def package_of(value: object) -> str:
    """Where the code of a function, a class or an object is from. A wrapper has its own."""
    if isinstance(value, FunctionType):
        return str(value.__globals__.get("__name__")).partition(".")[0]
    return str((value if isinstance(value, type) else type(value)).__module__).partition(".")[0]


def delegates_of(forward: Any) -> set[str]:
    """The attributes to which `forward` hands the module, as in `self.processor(self, x)`.

    A name counts only if the code uses it for nothing but to read that attribute.
    """
    found = set()
    for function in undecorated(forward):
        words = [""]
        for each in _instructions(function.__code__):
            if "FAST" in each.opname or each.opname == "LOAD_DEREF":
                words += each.argval if type(each.argval) is tuple else [each.argval]
            elif each.opcode in dis.hasname:
                words.append(("." if re.match(ATTRIBUTE, each.opname) else "?.") + each.argval)
            elif each.opname != "PUSH_NULL":
                words.append("?")
        text, own = " ".join(words), "".join(function.__code__.co_varnames[:1])
        for name in re.findall(rf" {own} (\.\w+ ){own} (?!\.)", text):
            if text.count(name) == text.count(f" {own} {name}"):
                found.add(name[1:-1])
    return found


def methods_of(cls: type) -> dict[str, FunctionType]:
    """The plain and static methods that `cls` adds to torch.nn's."""
    found: dict[str, Any] = {}
    for base in reversed(cls.__mro__):
        is_torchs = base is object or base.__module__.startswith("torch.")
        found.update(dict.fromkeys(vars(base)) if is_torchs else vars(base))
    members: dict[str, Any] = {
        n: m.__func__ if type(m) is staticmethod else m for n, m in found.items()
    }
    # A module is entered through `forward`, and a helper object through `__call__`.
    entry = None if hasattr(cls, "forward") else "__call__"
    names = [name for name in members if name == entry or not name.startswith("__")]
    return {name: members[name] for name in names if type(members[name]) is FunctionType}


def is_helper(value: object, caller: FunctionType) -> bool:
    """Whether `value` is a function that belongs to the same model as `caller`."""
    if not isinstance(value, FunctionType):
        return False
    first, second = (str(f.__module__).partition(".")[0] for f in (value, caller))
    # A library's shared utilities are many, and hold no model code.
    return value.__globals__ is caller.__globals__ or (
        first == second and first not in ("torch", "transformers", "fusedformer")
    )
