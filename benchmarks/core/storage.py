"""The results file: a `BenchRun` as JSON."""

import contextlib
import dataclasses
import json
from pathlib import Path
from typing import Any

from fusedformer.benchmarks.core.records import (
    BenchRun,
    Case,
    CaseResult,
    Ceilings,
    Measurement,
    Target,
    Timing,
    Work,
)
from fusedformer.kernels.runtime.files import write_atomically

FORMAT_VERSION = 2

_FAMILIES_OF_FORMAT_1 = {
    "A1": "padded",
    "A2": "fp32",
    "A3": "short",
    "A4": "packed",
    "A5": "bias",
    "A6": "rope-attention",
    "A7": "long",
    "A8": "decode",
    "N1": "norm",
    "N2": "add-norm",
    "R1": "rope",
    "H1": "host-time",
    "M1": "padded-training",
    "M2": "dense-training",
    "M3": "tiny-run",
    "M4": "generation",
    "M5": "transformers",
}


def check_destination(run: BenchRun, path: Path) -> None:
    if run.kind != "measurement" and "/benchmarks/results/" in path.resolve().as_posix():
        raise ValueError(
            f"{path.parent} holds only results measured on a GPU, and this is a {run.kind}. "
            "Choose another folder with --output."
        )


def save(run: BenchRun, path: Path) -> None:
    check_destination(run, path)
    document = {"format_version": FORMAT_VERSION, **dataclasses.asdict(run)}
    write_atomically(path, json.dumps(document, indent=1) + "\n")


def load(path: Path) -> BenchRun:
    try:
        return _decode(json.dumps(_in_this_format(json.loads(path.read_bytes()))))
    except KeyError as error:
        reason = f"{error} is missing"
    except (ValueError, TypeError, AttributeError) as error:
        reason = str(error)
    raise ValueError(
        f"{path} is not a readable results file ({reason}). "
        "Give a .json file written by `fusedformer bench`."
    )


def _decode(text: str) -> BenchRun:
    try:
        import pydantic
    except ImportError:  # A bare checkout must be able to resume. Then the types go unchecked.
        return BenchRun(**{name: _as_records(value) for name, value in json.loads(text).items()})
    try:
        return pydantic.TypeAdapter(BenchRun).validate_json(text)
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        raise ValueError(f"{'.'.join(map(str, first['loc']))}: {first['msg']}") from error


def _as_records(value: Any) -> Any:
    """Each JSON object becomes the record that takes its keys, if there is one."""
    if isinstance(value, list):
        return [_as_records(item) for item in value]
    if not isinstance(value, dict):
        return value
    fields = {name: _as_records(item) for name, item in value.items()}
    for record in (Case, CaseResult, Ceilings, Measurement, Target, Timing, Work):
        with contextlib.suppress(TypeError):
            return record(**fields) if fields else fields
    return fields


def _in_this_format(document: Any) -> Any:
    version = document.pop("format_version", None) if isinstance(document, dict) else None
    if version not in (1, FORMAT_VERSION):
        raise ValueError(f"expected format version 1 or {FORMAT_VERSION}, found {version!r}")
    if version == 1:
        for case in [*document["plan"], *(result["case"] for result in document["results"])]:
            case["family"] = _FAMILIES_OF_FORMAT_1.get(case["family"], case["family"])
        document["environment"] = {
            "device" if name == "card" else name: value
            for name, value in document["environment"].items()
        }
        if document["kind"] == "rehearsal":
            document["kind"] = "dry run"
    return document
