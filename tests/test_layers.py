"""Imports run one way, and each library's private names have one home."""

import ast
import graphlib
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
FOLDERS = ("kernels", "transformer", "benchmarks")

# In each group, a layer imports none that comes after it.
LAYERS = [
    ["kernels", "transformer", "benchmarks", "cli"],
    ["kernels.runtime", "kernels.common", "kernels.rope", "kernels.attention"],
    ["kernels.common", "kernels.norm", "kernels.loss", "kernels.activation"],
    ["kernels.attention.device", "kernels.attention.portable", "kernels.attention.hopper"],
    ["transformer.models", "transformer.fused", "transformer.swap"],
    ["transformer.modules", "transformer.fused", "transformer.generation", "transformer.training"],
    ["benchmarks.core", "benchmarks.peers", "benchmarks.cases", "benchmarks.run"],
]

HOMES = {
    "torch": ("kernels.runtime.torch_compat",),
    "triton": ("kernels.runtime.triton_compat", "kernels.offline"),
    "transformers": ("transformer.swap.rules.huggingface.compat",),
}


def module_name(path):
    parts = path.relative_to(ROOT).with_suffix("").parts
    return ".".join(part for part in parts if part not in ("fusedformer", "__init__"))


PATHS = [
    *(path for folder in FOLDERS for path in (ROOT / folder).rglob("*.py")),
    *ROOT.glob("fusedformer/*.py"),
    *ROOT.glob("fusedformer/cli/*.py"),
]
TREES = {module_name(path): ast.parse(path.read_bytes()) for path in PATHS}


def imported_names(tree):
    """Every dotted name that a module imports, inside functions too."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def our_imports(tree):
    for name in imported_names(tree):
        package, _, name = name.partition(".")
        if package == "fusedformer" and name != "__version__":
            yield name if name in TREES else name.rpartition(".")[0]


IMPORTS = {module: set(our_imports(tree)) for module, tree in TREES.items()}


def within(module, packages):
    return any(f"{module}.".startswith(f"{package}.") for package in packages)


def test_there_is_no_import_circle():
    assert set(graphlib.TopologicalSorter(IMPORTS).static_order()) == set(TREES)


@pytest.mark.parametrize("layers", LAYERS, ids=" < ".join)
def test_a_layer_imports_none_above_it(layers):
    for height, layer in enumerate(layers):
        modules = [module for module in IMPORTS if within(module, [layer])]
        upward = [
            (module, imported)
            for module in modules
            for imported in IMPORTS[module]
            if within(imported, layers[height + 1 :])
        ]
        assert modules and upward == []


@pytest.mark.parametrize("library", HOMES)
def test_private_names_have_one_home(library):
    private = re.compile(rf"{library}(\.\w+)*\._(?!_)")
    strays = {
        (module, name)
        for module, tree in TREES.items()
        if not within(module, HOMES[library])
        for name in (
            *imported_names(tree),
            *(ast.unparse(node) for node in ast.walk(tree) if isinstance(node, ast.Attribute)),
        )
        if private.match(name)
    }
    assert strays == set()
