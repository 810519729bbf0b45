"""From a function to its syntax tree, and back."""

import ast
import copy
import functools
import linecache
import warnings
from collections.abc import Callable
from types import CodeType, FunctionType

from fusedformer.transformer.swap.reader.bytecode import nested_code


def edited(function: FunctionType, edit: Callable[[ast.FunctionDef], None]) -> CodeType | None:
    """The code of `function` after `edit` has changed its definition in place.

    None if there is no source, or if that does not compile to the very code that is running.
    """
    code = function.__code__
    try:
        module = _parse("".join(linecache.getlines(code.co_filename, function.__globals__)))
        # What is defined beside the function has no bearing on its code. Imports have.
        body = [each for each in module.body if _holds(each, code) or not _is_definition(each)]
        module = ast.Module([copy.deepcopy(e) if _holds(e, code) else e for e in body], [])
        if _compile(module, code) != code:
            return None
        for node in ast.walk(module):
            if isinstance(node, ast.FunctionDef) and _first_line(node) == code.co_firstlineno:
                edit(node)
                return _compile(ast.fix_missing_locations(module), code)
    except SyntaxError:
        pass
    return None


@functools.lru_cache(maxsize=2)
def _parse(source: str) -> ast.Module:
    with warnings.catch_warnings(action="ignore"):  # Python gave them when it first read the file.
        return ast.parse(source)


def _compile(module: ast.Module, like: CodeType) -> CodeType | None:
    whole = compile(module, like.co_filename, "exec", dont_inherit=True)
    place = (like.co_qualname, like.co_firstlineno, like.co_freevars)
    found = (
        c for c in nested_code(whole) if (c.co_qualname, c.co_firstlineno, c.co_freevars) == place
    )
    return next(found, None)


def _is_definition(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.ClassDef | ast.FunctionDef)


def _holds(statement: ast.stmt, code: CodeType) -> bool:
    return _first_line(statement) <= code.co_firstlineno <= (statement.end_lineno or 0)


def _first_line(statement: ast.stmt) -> int:
    return min(node.lineno for node in [statement, *getattr(statement, "decorator_list", ())])
