"""The runs of statements that become steps. Wherever a step declines, the order stays as written.

h = a + b                            normed, h = add_norm(self, "norm", a, b)
skip = h                        ->   skip = h
y = self.mlp(self.norm(h))           y = self.mlp(normed)

q = self.q(x).view(s).transpose(1, 2)      one matrix product, if the layers are plain
k = self.k(x).view(s).transpose(1, 2)

q = self.q_norm(...)                       one kernel, if both are swapped RMSNorms
k = self.k_norm(...)
q, k = rotate(q, k, cos, sin)
"""

import ast
import copy
import itertools
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

PREFIX = "_swap_"
"""Of the variables and functions that the new code names."""

Block = list[ast.stmt]
# Code that names these can tell which variables it has.
_INTROSPECTION = {"locals", "vars", "globals", "eval", "exec", "dir"}
_UNSUPPORTED = (ast.Global, ast.Nonlocal, ast.NamedExpr, ast.Yield, ast.YieldFrom)
# What a shape may be written with, so that it can be worked out early.
_SIZES = (ast.Name, ast.Attribute, ast.Constant, ast.Starred, ast.UnaryOp, ast.USub, ast.Load)
_SCOPES = (ast.FunctionDef, ast.Lambda, ast.ClassDef, ast.Try, ast.With)


class Fusion(NamedTuple):
    """A pattern that was found, and the children that it names."""

    kind: Literal["add norm", "projections", "norm rope", "call"]
    children: tuple[str, ...]


class Rewriter:
    """Rewrites a method of `cls` in place, and lists what it has `found`."""

    def __init__(self, cls: type) -> None:
        self.found: list[Fusion] = []
        self._cls = cls

    def __call__(self, method: ast.FunctionDef) -> None:
        self._method, self._self = method, next(iter(method.args.args), ast.arg("")).arg
        if method.args.posonlyargs or not self._is_simple():
            return
        original = copy.deepcopy(method.body)
        for block in list(_blocks(method.body)):
            delayed = self._norm_rope(block)
            self._projections(block, delayed)
            self._add_norms(block)
        for node in list(_walk(method.body)):
            if (name := self._child(node)) is not None:
                self._replace(node, self._step("call", name, _argument(node)))
                self.found.append(Fusion("call", (name,)))
            elif isinstance(node, ast.Call) and (name := self._callee(node)) is not None:
                node.func = self._step("direct", name)
                self.found.append(Fusion("call", (name,)))
        # The compiler fuses the original statements by itself.
        method.body = [ast.If(ast.Call(_name("is_compiling"), [], []), original, method.body)]

    def _is_simple(self) -> bool:
        for node in ast.walk(ast.Module(self._method.body, [])):
            if isinstance(node, _UNSUPPORTED):
                return False
            if isinstance(node, ast.Name):
                assigns_self = node.id == self._self and not isinstance(node.ctx, ast.Load)
                if assigns_self or node.id in _INTROSPECTION or node.id.startswith(PREFIX):
                    return False
        return True

    def _callee(self, call: ast.Call) -> str | None:
        """The name in `self.name(...)`, unless it is the class's."""
        match call.func:
            case ast.Attribute(ast.Name(self._self), name):
                return None if hasattr(self._cls, name) or name.startswith("__") else name
        return None

    def _child(self, node: ast.AST) -> str | None:
        """The same in `self.name(x)`."""
        match node:
            case ast.Call(_, [x], []) if not isinstance(x, ast.Starred):
                return self._callee(node)
        return None

    def _step(self, step: str, names: Any, *arguments: ast.expr) -> ast.Call:
        owner = ast.Name(self._self, ast.Load())
        return ast.Call(_name(step), [owner, ast.Constant(names), *arguments], [])

    def _replace(self, node: Any, new: ast.expr) -> None:
        """Make `node` into `new`, where it stands and with its line."""
        node.__class__ = type(new)
        vars(node).update(vars(new))

    def _add_norms(self, block: Block) -> None:
        for statement in list(block):
            match statement:
                case ast.Assign([ast.Name(total) as target], ast.BinOp(a, ast.Add(), b)):
                    after = block[block.index(statement) + 1 :]
                    user = next((s for s in after if not _is_alias(s, total)), None)
                    call = self._first_call(getattr(user, "value", None))
                    if not isinstance(user, ast.Assign | ast.Return) or call is None:
                        continue
                    if (name := self._child(call)) and _id(_argument(call)) == total:
                        normed = f"normed_{len(self.found)}"
                        statement.targets = [ast.Tuple([_target(normed), target], ast.Store())]
                        statement.value = self._step("add_norm", name, a, b)
                        self._replace(call, _name(normed))
                        self.found.append(Fusion("add norm", (name,)))
                        _forget(block, user, normed)

    def _first_call(self, node: ast.expr | None) -> ast.Call | None:
        """The call in `node` that nothing precedes but looking up variables and children."""
        match node:
            case ast.BinOp(ast.Name(), _, right):
                return self._first_call(right)
            case ast.Call(ast.Attribute(ast.Name(self._self)), [first, *_]):
                return node if isinstance(first, ast.Name) else self._first_call(first)
        return None

    def _chain(self, statement: ast.stmt) -> list[tuple[str, ast.Call]] | None:
        """For `y = self.f(x).view(s).transpose(1, 2)` and the like, each call from the first on."""
        if not isinstance(statement, ast.Assign) or _assigned(statement) is None:
            return None
        node, calls = statement.value, []
        while isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
            is_child = self._child(node) is not None
            calls.append(("child" if is_child else node.func.attr, node))
            node = _argument(node) if is_child else node.func.value
        return calls[::-1] if isinstance(node, ast.Name) else None

    def _projection(self, statement: ast.stmt, delayed: list[ast.Call]) -> tuple[str, str] | None:
        """The x and the shape of `y = self.f(x).view(shape).transpose(1, 2)`.

        Such a result is strided as it is, so the code cannot tell that it is a slice.
        """
        calls = [each for each in self._chain(statement) or [] if each[1] not in delayed]
        match calls:
            case [("child", first), ("view" | "reshape", view), ("transpose", last)]:
                x, y = _id(_argument(first)), _assigned(statement)
                parts = [node for size in view.args for node in ast.walk(size)]
                is_plain = not view.keywords and all(isinstance(n, _SIZES) for n in parts)
                if x and is_plain and _swaps_1_and_2(last) and y not in (x, *map(_id, parts)):
                    shape = ast.unparse(ast.Tuple(view.args, ast.Load()))
                    return None if self._is_viewed(statement) else (x, shape)
        return None

    def _is_viewed(self, statement: ast.stmt) -> bool:
        """Whether the method takes a view, which a slice may not have, of what this assigns."""
        return any(
            isinstance(node, ast.Attribute)
            and node.attr in ("view", "view_as", "as_strided")
            and _assigned(statement) in map(_id, ast.walk(node))
            for node in ast.walk(self._method)
        )

    def _projections(self, block: Block, delayed: list[ast.Call]) -> None:
        groups = itertools.groupby(block, lambda statement: self._projection(statement, delayed))
        runs: list[list[Any]] = [list(group) for key, group in groups if key is not None]
        for run in runs:
            if len(run) < 2:
                continue
            chains = [dict(reversed(self._chain(statement) or [])) for statement in run]
            names = tuple(self._child(chain["child"]) or "" for chain in chains)
            view = chains[0].get("view") or chains[0]["reshape"]
            operands = copy.deepcopy([_argument(chains[0]["child"]), *view.args])
            parts: ast.expr = self._step("project", names, *operands)
            if any(node in delayed for statement in run for node in ast.walk(statement)):
                parts = ast.BoolOp(ast.And(), [_name("norms"), parts])
            _insert(block, run[0], "parts", parts)
            _forget(block, run[-1], "parts")
            for index, assignment in enumerate(run):
                part = ast.Subscript(_name("parts"), ast.Constant(index), ast.Load())
                assignment.value = ast.IfExp(_name("parts"), part, assignment.value)
            self.found.append(Fusion("projections", names))
        for call in delayed:
            name, x = self._child(call), _argument(call)
            self._replace(call, self._step("call_unless", name, x, _name("norms")))

    def _norm_rope(self, block: Block) -> list[ast.Call]:
        """Return the calls of the two norms, which now wait for the rotation."""
        for index, statement in enumerate(block):
            match statement:
                case ast.Assign(
                    [ast.Tuple([ast.Name(q), ast.Name(k)])],
                    ast.Call(
                        ast.Name(), [ast.Name(), ast.Name(), ast.Name(), ast.Name()], []
                    ) as call,
                ) if [q, k] == [_id(x) for x in call.args[:2]] and len({*map(_id, call.args)}) == 4:
                    found = [self._last_norm(block[:index], x) for x in (q, k)]
                    if None in found:
                        continue
                    starts, norms, transposed = zip(*found, strict=True)
                    if transposed[0] != transposed[1]:
                        continue
                    names = tuple(self._child(norm) or "" for norm in norms)
                    first = min(starts, key=block.index)
                    _insert(block, first, "norms", self._step("head_norms", names))
                    arguments = [_name("norms"), ast.Constant(transposed[0]), call.func, *call.args]
                    self._replace(call, ast.Call(_name("norm_rope"), arguments, []))
                    self._spare(q, k)
                    self.found.append(Fusion("norm rope", names))
                    return list(norms)
        return []

    def _last_norm(self, before: Block, x: str) -> tuple[ast.stmt, ast.Call, bool] | None:
        """The statement and call that give `x`, unread since, and whether it is then transposed."""
        for statement in reversed(before):
            calls = self._chain(statement)
            if calls is None:
                if not (isinstance(statement, ast.Assign) and _id(statement.value)):
                    return None
            elif any(kind not in ("child", "view", "reshape", "transpose") for kind, _ in calls):
                return None
            elif _assigned(statement) == x and calls:
                transposed = calls[-1][0] == "transpose" and _swaps_1_and_2(calls[-1][1])
                kind, call = calls[-1 - transposed] if len(calls) > transposed else ("", None)
                return (statement, call, transposed) if kind == "child" and call else None
            if x in map(_id, ast.walk(statement)):
                return None
        return None

    def _spare(self, q: str, k: str) -> None:
        """Let the attention function, `f(self, q, k, ...)`, make q and k again for its gradient."""
        for node in list(_walk(self._method.body)):
            if isinstance(node, ast.Call) and [*map(_id, node.args[:3])] == [self._self, q, k]:
                node.func = ast.Call(_name("sparing"), [node.func, *node.args[1:3]], [])


def _blocks(block: Block) -> Iterator[Block]:
    yield block
    for statement in block:
        if isinstance(statement, ast.If):
            yield from _blocks(statement.body)
            yield from _blocks(statement.orelse)


def _walk(nodes: Any) -> Iterator[ast.AST]:
    """Inner nodes first. It stays out of scopes in which `self` may be another object."""
    for node in nodes:
        if not isinstance(
            node, (*_SCOPES, ast.ListComp, ast.GeneratorExp, ast.DictComp, ast.SetComp)
        ):
            yield from _walk(ast.iter_child_nodes(node))
            yield node


def _id(node: ast.AST) -> str | None:
    return node.id if isinstance(node, ast.Name) else None


def _argument(call: Any) -> ast.expr:
    argument: ast.expr = call.args[0]
    return argument


def _assigned(statement: ast.stmt) -> str | None:
    is_single = isinstance(statement, ast.Assign) and len(statement.targets) == 1
    return _id(statement.targets[0]) if is_single else None  # type: ignore[attr-defined]


def _is_alias(statement: ast.stmt, x: str) -> bool:
    return _assigned(statement) is not None and _id(statement.value) == x  # type: ignore[attr-defined]


def _swaps_1_and_2(call: ast.Call) -> bool:
    return not call.keywords and sorted(map(ast.unparse, call.args)) == ["1", "2"]


def _name(name: str) -> ast.Name:
    return ast.Name(PREFIX + name, ast.Load())


def _target(name: str) -> ast.Name:
    return ast.Name(PREFIX + name, ast.Store())


def _insert(block: Block, before: ast.stmt, name: str, value: ast.expr) -> None:
    block.insert(block.index(before), ast.copy_location(ast.Assign([_target(name)], value), before))


def _forget(block: Block, after: ast.stmt, name: str) -> None:
    """A variable of ours must not keep a tensor for longer than the original code did."""
    deletion = ast.Delete([ast.Name(PREFIX + name, ast.Del())])
    block.insert(block.index(after) + 1, ast.copy_location(deletion, after))
