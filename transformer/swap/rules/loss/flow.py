"""Follow a head's logits through the source of a model's `forward`.

No formula describes that method: it is decorated, takes any keywords and does much else. It need
not be replaced either. It is enough that it does nothing to the logits but what `DeferredLogits`
can put off, takes their cross-entropy, and returns them.
"""

import ast
import dataclasses
import functools
import inspect
import textwrap
from collections.abc import Iterable
from types import CodeType, FunctionType, MethodType
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fusedformer.transformer.fused.guard import ROOT, Guard, is_stock, original_class
from fusedformer.transformer.swap.reader.bytecode import names_in, undecorated
from fusedformer.transformer.swap.report import LeftAlone
from fusedformer.transformer.swap.rules.loss.logits import METHODS, QUERIES

_DEEPEST_CALL = 8
# Their decorators set modes and repack the output. Anyone else's might compute with the logits.
_TRUSTED_DECORATORS = ("torch", "transformers")


class _Object(NamedTuple):
    """Something that the code names, and the guard's variable for it."""

    variable: str
    value: Any


def require_cross_entropy(model: nn.Module, head: nn.Module, guard: Guard) -> None:
    """Raise `LeftAlone` unless `model` takes the cross-entropy of `head`'s logits, and no more."""
    search = _Search(head, guard)
    search.follow_forward(_Object(ROOT, model), original_class(model), set())
    if not search.found_loss:
        raise LeftAlone("no call of its head was seen to lead to a cross-entropy")


@dataclasses.dataclass
class _Search:
    """What the functions of one model share. Its methods say if a call returns the logits.

    Attributes:
        fields: The names under which a dataclass or a dict has been given the logits.
    """

    head: nn.Module
    guard: Guard
    found_loss: bool = False
    depth: int = 0
    fields: set[int | str] = dataclasses.field(default_factory=set)

    def follow_forward(self, module: _Object, cls: type, holders: set[int | str]) -> bool:
        return self.follow_function(self.guard.keep(cls, "forward"), module, holders)

    def follow_function(
        self, function: Any, instance: _Object | None, holders: set[int | str]
    ) -> bool:
        """`holders` are the positions and keywords of the arguments that hold logits."""
        if not isinstance(inspect.unwrap(function), FunctionType) or self.depth == _DEEPEST_CALL:
            raise LeftAlone(f"its logits go into `{_name_of(function)}`")
        *decorators, function = undecorated(function)
        for each in decorators:
            if each.__globals__["__name__"].partition(".")[0] not in _TRUSTED_DECORATORS:
                raise LeftAlone(f"its logits go through `{each.__code__.co_qualname}`")
        self.guard.require_same(self.guard.constant(function), function)
        definition = _definition(function.__code__)
        positional = [each.arg for each in (*definition.args.posonlyargs, *definition.args.args)]
        known = {} if instance is None else {positional.pop(0): instance}
        names = dict(enumerate(positional)) | {name: name for name in positional}
        if not holders <= names.keys():
            raise LeftAlone(f"its logits go into `{function.__name__}`")
        flow = _Flow(self, function, known, {names[each] for each in holders})
        self.depth += 1
        flow.visit_all(definition.body)
        self.depth -= 1
        return flow.returns_logits

    def follow_call(self, callee: _Object, holders: set[int | str]) -> bool:
        variable, value = callee
        if value is self.head and not holders:
            return True
        if isinstance(value, nn.Module):
            return self.follow_forward(callee, self.guard.skip_call(variable, value), holders)
        if isinstance(value, MethodType):
            self.guard.require_same(self.guard.attribute(variable, "__func__"), value.__func__)
            instance = _Object(self.guard.attribute(variable, "__self__"), value.__self__)
            return self.follow_function(value.__func__, instance, holders)
        same = "==" if inspect.isbuiltin(value) else "is"  # A builtin method is made at each look.
        self.guard.require(f"{variable} {same} {self.guard.constant(value)}")
        if is_stock(value, "cross_entropy") and holders <= {0, "input"}:
            self.found_loss = True
            return False
        if value is torch.tanh or value is F.tanh:
            return True
        if dataclasses.is_dataclass(value):
            names = dict(enumerate(field.name for field in dataclasses.fields(value)))
            self.fields |= {names[each] if isinstance(each, int) else each for each in holders}
            return True
        if is_stock(value, _name_of(value)):  # PyTorch's other functions all read the values.
            raise LeftAlone(f"its logits go into `{_name_of(value)}`")
        return self.follow_function(value, None, holders)


class _Flow(ast.NodeVisitor):
    """Tracks which of one function's variables hold the logits, or a container with them.

    Visiting an expression says whether it holds them. What has no method here must not get them.
    """

    def __init__(
        self, search: _Search, function: FunctionType, known: dict[str, _Object], holders: set[str]
    ) -> None:
        self._search, self._function = search, function
        self._known, self._holders = known, holders
        self._instance = next(iter(known.values()), None)
        self.returns_logits = False

    def visit_all(self, nodes: Iterable[ast.AST | None]) -> bool:
        holds = [self.visit(node) for node in nodes if node is not None]
        return any(holds)

    def generic_visit(self, node: ast.AST) -> bool:
        before = set(self._holders)
        if self.visit_all(ast.iter_child_nodes(node)):
            raise _other_use(node)
        self._holders |= before  # The body of a loop or a `try` may not run.
        return False

    def visit_For(self, node: ast.For | ast.While) -> None:
        for _ in range(2):  # One pass may leave the logits to the next.
            self.generic_visit(node)

    visit_While = visit_For  # noqa: N815

    def visit_AnnAssign(self, node: ast.AnnAssign) -> None:
        if node.value is not None:
            self.visit_Assign(ast.Assign([node.target], node.value, lineno=node.lineno))

    def visit_Assign(self, node: ast.Assign) -> None:
        holds = self.visit(node.value)
        for target in node.targets:
            if not isinstance(target, ast.Name):
                if holds or self.visit(target):
                    raise _other_use(node)
                continue
            self._holders = self._holders | {target.id} if holds else self._holders - {target.id}
            self._known.pop(target.id, None)
            if isinstance(node.value, ast.Call) and (criterion := self._resolve(node.value)):
                self._known[target.id] = criterion

    def visit_If(self, node: ast.If) -> None:
        if self.visit(node.test):
            raise _other_use(node.test)
        before = set(self._holders), dict(self._known)
        self.visit_all(node.body)
        holders, known = self._holders, self._known
        self._holders, self._known = before
        self.visit_all(node.orelse)
        self._holders |= holders
        self._known = {name: each for name, each in known.items() if name in self._known}

    def visit_Return(self, node: ast.Return) -> None:
        self.returns_logits |= self.visit_all([node.value])

    def visit_Name(self, node: ast.Name) -> bool:
        return node.id in self._holders

    def visit_Attribute(self, node: ast.Attribute) -> bool:
        if self._find(node) is self._search.head:
            raise LeftAlone(f"it passes on `{ast.unparse(node)}`, which may be called anywhere")
        if self._find(node.value) is not None or not self.visit(node.value):
            return False
        if hasattr(Tensor, node.attr) and node.attr not in QUERIES:
            raise _other_use(node)
        return node.attr in self._search.fields

    def visit_Subscript(self, node: ast.Subscript) -> bool:
        key = _constant(node.slice)
        return self._passes_on(node) and (not isinstance(key, str) or key in self._search.fields)

    def visit_Dict(self, node: ast.Dict) -> bool:
        items = zip(node.keys, node.values, strict=True)
        keys = {_constant(key) for key, value in items if self.visit(value)}
        if None in keys:
            raise _other_use(node)
        self._search.fields |= keys
        return bool(keys)

    def visit_BinOp(self, node: ast.BinOp) -> bool:
        if not isinstance(node.op, ast.Add | ast.Mult | ast.Div):
            return self.generic_visit(node)
        return self._passes_on(node)

    def _passes_on(self, node: ast.expr) -> bool:
        return self.visit_all(ast.iter_child_nodes(node))

    visit_IfExp = visit_Tuple = visit_List = _passes_on  # noqa: N815

    def visit_Call(self, node: ast.Call) -> bool:
        arguments: dict[int | str, ast.expr] = dict(enumerate(node.args))
        arguments |= {each.arg or f"**{i}": each.value for i, each in enumerate(node.keywords)}
        holders = {key for key, argument in arguments.items() if self.visit(argument)}
        is_named = self._find(node.func) is not None
        if not is_named and isinstance(node.func, ast.Attribute) and self.visit(node.func.value):
            if holders or node.func.attr not in (*METHODS, *QUERIES):
                raise _other_use(node)
            return node.func.attr in METHODS
        if not holders and not self._leads_to_head(node.func):
            return False
        if (callee := self._resolve(node.func)) is None:
            raise _other_use(node)
        return self._search.follow_call(callee, holders)

    def _leads_to_head(self, node: ast.expr) -> bool:
        """Whether `node` names the head, a module around it, or a method that names either."""
        found = self._find(node)
        if isinstance(found, MethodType) and isinstance(found.__self__, nn.Module):
            named = names_in(cast(FunctionType, found.__func__)) | {found.__name__}
            children = found.__self__.named_children()
            modules = [child for name, child in children if name in named or "forward" in named]
        else:
            modules = [found] if isinstance(found, nn.Module) else []
        return any(self._search.head in module.modules() for module in modules)

    def _find(self, node: ast.expr) -> Any:
        """The part of the model that `node` names now, or None. The guard is not told."""
        if isinstance(node, ast.Name) and node.id in self._known:
            return self._known[node.id].value
        if isinstance(node, ast.Attribute):
            owner = self._find(node.value)
            is_model = isinstance(owner, nn.Module | super)
            return getattr(owner, node.attr, None) if is_model else None
        if isinstance(node, ast.Call) and ast.unparse(node) == "super()" and self._instance:
            return super(self._own_class(), self._instance.value)
        return None

    def _own_class(self) -> Any:
        return inspect.getclosurevars(self._function).nonlocals["__class__"]

    def _resolve(self, node: ast.expr) -> _Object | None:
        """What `node` is on every call, if that is known."""
        guard, function = self._search.guard, self._function
        if isinstance(node, ast.Name) and node.id in self._known:
            return self._known[node.id]
        if isinstance(node, ast.Name) and node.id in _global_names(function):
            return _Object(guard.global_of(function, node.id), function.__globals__[node.id])
        if isinstance(node, ast.Attribute):
            owner = self._resolve(node.value)
            if owner is not None and hasattr(owner.value, node.attr):
                value = getattr(owner.value, node.attr)
                return _Object(guard.attribute(owner.variable, node.attr), value)
        if self._instance and isinstance(parent := self._find(node), super):
            source = f"super({guard.constant(self._own_class())}, {self._instance.variable})"
            return _Object(guard.fetch(source), parent)
        if isinstance(node, ast.Call) and ast.unparse(node.func).endswith("CrossEntropyLoss"):
            cls = self._resolve(node.func)
            if cls is not None and cls.value is nn.CrossEntropyLoss:
                guard.require_same(*cls)
                criterion = nn.CrossEntropyLoss()
                return _Object(guard.constant(criterion), criterion)
        return None


@functools.lru_cache(maxsize=256)
def _definition(code: CodeType) -> ast.FunctionDef:
    try:
        # Dedenting would fail on a string whose lines start in the first column.
        source = inspect.getsource(code)
        module = ast.parse(f"if True:\n{source}" if source[0].isspace() else source)
        definition = next((n for n in ast.walk(module) if isinstance(n, ast.FunctionDef)), None)
    except (OSError, SyntaxError):
        definition = None
    if definition is None or definition.name != code.co_name:
        raise LeftAlone(f"the source of `{code.co_name}` cannot be read")
    return definition


def _global_names(function: FunctionType) -> set[str]:
    code = function.__code__
    return function.__globals__.keys() - {*code.co_varnames, *code.co_cellvars, *code.co_freevars}


def _constant(node: ast.expr | None) -> Any:
    return node.value if isinstance(node, ast.Constant) else None


def _name_of(value: object) -> str:
    return str(getattr(value, "__name__", type(value).__name__))


def _other_use(node: ast.AST) -> LeftAlone:
    source = textwrap.shorten(ast.unparse(node), 80, placeholder=" ...")
    return LeftAlone(f"its logits also reach `{source}`")
