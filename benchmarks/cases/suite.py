"""The catalogue of families, and choosing cases from it."""

import dataclasses
import random
from collections.abc import Sequence
from typing import Literal

import torch

from fusedformer.benchmarks.cases import (
    attention,
    generation,
    host_time,
    hugging_face,
    memory,
    rows,
    training,
)
from fusedformer.benchmarks.core.records import DTYPES, Case, Options
from fusedformer.benchmarks.core.spec import Family, Workload
from fusedformer.kernels.runtime.launch import Launch

Suite = Literal["quick", "standard", "full"]

FAMILIES: dict[str, Family] = {
    family.name: family
    for module in (attention, rows, host_time, memory, training, generation, hugging_face)
    for family in module.FAMILIES
}
META = torch.device("meta")
"""A workload that is built here costs nothing, and tells its candidates and launches."""

_ODD_CASES = {"quick": 0, "standard": 1, "full": 3}


def build(case: Case, device: torch.device, seed: int = 0) -> Workload:
    torch.manual_seed(seed)
    return FAMILIES[case.family].build(case, device)


def select(words: Sequence[str]) -> list[Family]:
    """The families that `words` name, by name, id or an id's letter; all if there are none."""
    chosen: dict[str, Family] = {}
    for word in " ".join(words).replace(",", " ").split():
        matches = {
            name: family
            for name, family in FAMILIES.items()
            if word.lower() in (name, family.id.lower(), family.id[0].lower())
        }
        if not matches:
            known = ", ".join(f"{family.name} ({family.id})" for family in FAMILIES.values())
            raise ValueError(f"There is no benchmark family {word!r}. Choose from {known}.")
        chosen |= matches
    return list((chosen or FAMILIES).values())


def runnable(families: Sequence[Family]) -> tuple[list[Family], list[str]]:
    """The families that can run here, and a sentence about each of the others."""
    left_out = [
        f"{family.name} is left out: it needs `pip install {family.needs}`."
        for family in families
        if not family.available
    ]
    if len(left_out) == len(families):
        raise ValueError(" ".join(left_out))
    return [family for family in families if family.available], left_out


def plan(
    families: Sequence[Family],
    suite: Suite,
    *,
    seed: int = 0,
    tiny: bool = False,
    changes: Options | None = None,
) -> list[Case]:
    """The cases to run. `changes` to the options give one case per family: the user's own."""
    cases: list[Case] = []
    for family in families:
        if changes:
            cases.append(users_case(family, (family.tiny[0] if tiny else {}) | changes))
        elif tiny:
            count = len(family.quick) if suite == "quick" else len(family.tiny)
            cases += map(family.case, family.tiny[:count])
        elif suite == "quick":
            cases += map(family.case, family.quick)
        else:
            cases += map(family.case, [*family.standard, *(family.full if suite == "full" else ())])
            cases += _odd_cases(family, _ODD_CASES[suite], seed)
    return list({case.key: case for case in cases}.values())


def users_case(family: Family, changes: Options) -> Case:
    """Raises now, and not in a worker, what the family or our op has to say about the shape."""
    for name, value in changes.items():
        _check_option(family, name, value)
    case = dataclasses.replace(family.case(changes), origin="user")
    launches_of(case)
    return case


def launches_of(case: Case) -> list[Launch]:
    """What our op would launch, found without running it. Nothing for a whole model."""
    from fusedformer.kernels.offline.compiler import dry_run

    workload = FAMILIES[case.family].build(case, META)
    with dry_run() as launches:
        if not workload.whole_model:
            workload.start(workload.candidates[0], workload.last_stage)()
    return launches


def changes_from(shape: str, **given: int | str | None) -> Options:
    """The options in a `--shape` such as `length=777,head_dim=96`, and those `given` apart."""
    options: Options = {name: value for name, value in given.items() if value}
    for item in shape.replace(",", " ").split():
        name, equals, value = item.partition("=")
        if not (name and equals and value):
            raise ValueError(
                f"Expected name=value in --shape, got {item!r}. Example: length=777,head_dim=96."
            )
        options[name] = int(value) if value.isdecimal() else value
    return options


def _odd_cases(family: Family, count: int, seed: int) -> list[Case]:
    if family.odd is None:
        return []
    draws = random.Random(f"{seed} {family.id}")
    return [dataclasses.replace(family.case(family.odd(draws)), origin="odd") for _ in range(count)]


def _check_option(family: Family, name: str, value: object) -> None:
    known = dict.fromkeys([*family.defaults, *family.optional])
    words = {"dtype": tuple(DTYPES), **family.words}
    if name not in known:
        raise ValueError(
            f"{family.name} has no option {name!r}. Its options are {', '.join(known)}."
        )
    if name in words and value not in words[name]:
        raise ValueError(
            f"Expected {name} of {family.name} to be one of {', '.join(words[name])}, "
            f"got {value!r}."
        )
    least = 0 if name == "dropout" else 1
    if name not in words and not (isinstance(value, int) and value >= least):
        raise ValueError(f"Expected {name} to be a positive whole number, got {value!r}.")
