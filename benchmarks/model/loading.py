"""The one way to name a model and its step on a command line."""

import importlib
import importlib.util
import inspect
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from torch import Tensor, nn

from fusedformer.benchmarks.cases.reference import built_in
from fusedformer.benchmarks.core.device import Call, Device
from fusedformer.benchmarks.model.pretrained import load_pretrained

_BUILT_IN = ("gpt", "encoder-decoder")
_CONTRACT = "Return (model, inputs), with inputs a tensor, a tuple or a dict; or (model, step)."


def load(
    source: str,
    device: Device,
    *,
    batch: int | None = None,
    length: int | None = None,
    dtype: str | None = None,
) -> tuple[nn.Module, Call]:
    """The model that `source` names, and a step that runs it and returns its outputs."""
    sizes = {"batch": batch, "length": length, "dtype": dtype}
    given: dict[str, Any] = {name: value for name, value in sizes.items() if value is not None}
    small = not device.is_gpu or device.simulated
    if source in _BUILT_IN:
        return built_in(source, device.torch_device, small=small, **given)
    if (":" in source or source.endswith(".py")) and not Path(source).is_dir():
        return _from_factory(source, given)
    return load_pretrained(source, device.torch_device, small=small, **given)


def find_function(spec: str) -> Callable[..., Any]:
    """The function that `file.py:name` or `package.module:name` names."""
    place, _, name = spec.rpartition(":")
    is_module = all(part.isidentifier() for part in place.split("."))
    if not name.isidentifier() or not (is_module or place.endswith(".py")):
        raise ValueError(f"Expected file.py:function or package.module:function, got {spec!r}.")
    _search_first(Path.cwd())  # As `python -m` does, but a console script does not.
    try:
        module = _import_file(place) if place.endswith(".py") else importlib.import_module(place)
    except ModuleNotFoundError as error:
        raise ValueError(
            f"Cannot import {place}: {error}. Run from the folder that holds it, "
            "or install what is missing."
        ) from error
    function: Callable[..., Any] | None = getattr(module, name, None)
    if not callable(function):
        raise ValueError(f"{place} has no function {name!r}. Check the name after the colon.")
    return function


def _search_first(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.insert(0, str(folder))


def _import_file(file: str) -> ModuleType:
    """As `python file.py` would run it, beside its neighbours, but not as `__main__`."""
    path = Path(file).expanduser().resolve()
    if not path.is_file():
        raise ValueError(f"There is no file {path}. Check the path before the colon.")
    _search_first(path.parent)
    name = path.stem.replace(".", "_")
    while name in sys.modules:
        if getattr(sys.modules[name], "__file__", None) == str(path):
            return sys.modules[name]
        name += "_"  # The user's `profile.py` must not displace the module of that name.
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return module


def _from_factory(source: str, options: Mapping[str, Any]) -> tuple[nn.Module, Call]:
    factory = find_function(source)
    try:
        inspect.signature(factory).bind(**options)
    except TypeError as error:
        raise ValueError(
            f"Cannot call {source}: {error}. A factory takes no arguments but those of --batch, "
            "--length and --dtype that you give, as keywords."
        ) from error
    made = factory(**options)
    if not (isinstance(made, tuple) and len(made) == 2 and isinstance(made[0], nn.Module)):
        raise ValueError(f"{source} returned {type(made).__name__}. {_CONTRACT}")
    model, inputs = made
    if isinstance(inputs, Mapping):
        return model, lambda: model(**inputs)
    if isinstance(inputs, tuple | list):
        return model, lambda: model(*inputs)
    if isinstance(inputs, Tensor):
        return model, lambda: model(inputs)
    if callable(inputs):
        return model, inputs
    raise ValueError(f"{source} returned inputs of type {type(inputs).__name__}. {_CONTRACT}")
