"""Whether a module's settings switch a call off, in code that is too rich to be read.

This only serves the report. It follows the jumps of the bytecode, and decides those that test an
attribute of the module, of its config or of a global against nothing or against a constant.
"""

import dis
import inspect
import itertools
import operator
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from torch import nn

from fusedformer.transformer.fused.guard import original_class
from fusedformer.transformer.swap.reader.bytecode import is_helper, undecorated
from fusedformer.transformer.swap.reader.symbols import is_plain

_TESTS: dict[str, Any] = {"==": operator.eq, "!=": operator.ne, "IS_OP": operator.is_}
_TESTS["CONTAINS_OP"] = lambda item, items: item in items
_ENDS = ("RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE")
_NO_EFFECT = ("TO_BOOL", "EXTENDED_ARG", "NOP")
_MISSING = object()


class _Known(NamedTuple):
    """A value on the stack, and the setting that it comes from."""

    value: Any
    setting: str = ""


def switches_that_avoid(module: nn.Module, function: object) -> list[str] | None:
    """The settings by which `forward` never gets to `function`.

    Empty if it may. None if no way to it was seen, whatever the settings.
    """
    as_set, however_set = _Walk(module, decides=True), _Walk(module, decides=False)
    if id(function) not in however_set.loaded:
        return None
    return [] if id(function) in as_set.loaded else list(as_set.settings)


class _Walk:
    def __init__(self, module: nn.Module, decides: bool) -> None:
        self.loaded: set[int] = set()
        self.settings: dict[str, None] = {}
        self._module, self._decides = module, decides
        self._visited: set[FunctionType] = set()
        self._enter(original_class(module).forward, is_method=True)

    def _enter(self, outermost: Any, is_method: bool) -> None:
        for function in set(undecorated(outermost)) - self._visited:
            self._visited.add(function)
            code = list(dis.get_instructions(function))
            places = {each.offset: index for index, each in enumerate(code)}
            handlers = [i for i, each in enumerate(code) if each.opname == "PUSH_EXC_INFO"]
            pending, done = [0, *handlers], set()
            while pending:
                if (start := pending.pop()) not in done:
                    done.add(start)
                    offsets = self._run_to_a_jump(function, is_method, code[start:])
                    pending += [places[offset] for offset in offsets]

    def _run_to_a_jump(
        self, function: FunctionType, is_method: bool, code: list[dis.Instruction]
    ) -> list[int]:
        """The offsets at which it may go on."""
        stack: list[_Known] = []
        for each, following in itertools.pairwise(code):
            if each.opname in _ENDS:
                break
            if each.opcode not in dis.hasjrel:
                stack = self._step(function, is_method, each, stack)
            elif each.opname.startswith(("JUMP_FORWARD", "JUMP_BACKWARD")):
                return [each.argval]
            elif (jumps := self._jumps(each.opname, stack)) is None:
                return [each.argval, following.offset]
            else:
                return [each.argval if jumps else following.offset]
        return []

    def _jumps(self, opname: str, stack: list[_Known]) -> bool | None:
        if not (self._decides and stack and "_IF_" in opname):
            return None
        value, setting = stack[-1]
        if "NONE" not in opname and not is_plain(value):
            return None
        self.settings.update({setting: None} if setting else {})
        if "NONE" in opname:
            return (value is None) != ("NOT_NONE" in opname)
        return bool(value) == ("TRUE" in opname)

    def _step(
        self, function: FunctionType, is_method: bool, each: dis.Instruction, stack: list[_Known]
    ) -> list[_Known]:
        """The known top of the stack after one instruction."""
        name, opname = each.argval, each.opname
        if opname in _NO_EFFECT:
            return stack
        if opname == "LOAD_CONST":
            return [*stack, _Known(name)]
        if opname == "LOAD_GLOBAL" and name in function.__globals__:
            return [*stack, self._load(function, name, function.__globals__[name], False)]
        if "LOAD_FAST" in opname or opname == "LOAD_DEREF":
            last = name[-1] if isinstance(name, tuple) else name
            is_self = is_method and (last,) == function.__code__.co_varnames[:1]
            return [_Known(self._module)] if is_self else []
        if opname in ("LOAD_ATTR", "LOAD_METHOD"):
            return self._attribute(function, name, stack)
        test = _TESTS.get(name if opname == "COMPARE_OP" else opname)
        if test is None or len(stack) < 2 or not is_plain(stack[-2].value):
            return []
        left, right = stack[-2:]
        if not (is_plain(right.value) or isinstance(right.value, tuple | frozenset)):
            return []
        inverted = opname != "COMPARE_OP" and bool(name)
        return [_Known(test(left.value, right.value) != inverted, left.setting or right.setting)]

    def _attribute(self, function: FunctionType, name: str, stack: list[_Known]) -> list[_Known]:
        if not stack:  # The kernels only run there.
            return [_Known(True)] if name == "is_cuda" else []
        owner = stack[-1].value
        if owner is self._module and inspect.ismethod(getattr(owner, name, None)):
            self._enter(getattr(original_class(owner), name, None), is_method=True)
            return []
        value = _MISSING if name == "training" else getattr(owner, name, _MISSING)
        if value is _MISSING:
            return []
        return [*stack[:-1], self._load(function, name, value, not isinstance(owner, ModuleType))]

    def _load(self, function: FunctionType, name: str, value: Any, is_member: bool) -> _Known:
        self.loaded.add(id(value))
        if is_helper(value, function) or (is_member and isinstance(value, FunctionType)):
            self._enter(value, is_method=False)
        return _Known(value, f"`{name}` is {value!r}" if is_plain(value) else f"`{name}` is set")
