"""Every family, and choosing cases from them."""

import dataclasses
import random
from collections.abc import Sequence
from typing import Literal

from fusedformer.benchmarks.cases import attention, generation, hugging_face, rows, training
from fusedformer.benchmarks.core.device import Meta
from fusedformer.benchmarks.core.records import Case
from fusedformer.benchmarks.core.spec import Family, Options
from fusedformer.benchmarks.core.timing import DTYPES

Suite = Literal["quick", "standard", "full"]

FAMILIES: dict[str, Family] = {
    family.id: family
    for module in (attention, rows, training, generation, hugging_face)
    for family in module.FAMILIES
}

_ODD_CASES = {"quick": 0, "standard": 1, "full": 3}


def select(words: Sequence[str]) -> list[Family]:
    """The families that `words` name, by id, name or an id's letter; all if there are none."""
    chosen: dict[str, Family] = {}
    for word in " ".join(words).replace(",", " ").split():
        matches = {
            id: family
            for id, family in FAMILIES.items()
            if word.lower() in (id.lower(), id[0].lower(), family.name)
        }
        if not matches:
            known = ", ".join(f"{family.id} ({family.name})" for family in FAMILIES.values())
            raise ValueError(f"There is no benchmark family {word!r}. Choose from {known}.")
        chosen |= matches
    return list((chosen or FAMILIES).values())


def runnable(families: Sequence[Family]) -> tuple[list[Family], list[str]]:
    """The families that can run here, and a sentence about each of the others."""
    absent = [
        f"{family.id} is left out: it needs `pip install {family.needs}`."
        for family in families
        if not family.available
    ]
    if len(absent) == len(families):
        raise ValueError(" ".join(absent))
    return [family for family in families if family.available], absent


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
            _check_changes(family, changes)
            case = family.case((family.tiny[0] if tiny else {}) | changes)
            _try_out(family, case)
            cases.append(dataclasses.replace(case, origin="user"))
        elif tiny:
            count = len(family.quick) if suite == "quick" else len(family.tiny)
            cases += map(family.case, family.tiny[:count])
        elif suite == "quick":
            cases += map(family.case, family.quick)
        else:
            cases += map(family.case, [*family.standard, *(family.full if suite == "full" else ())])
            draws = random.Random(f"{seed} {family.id}")
            for _ in range(_ODD_CASES[suite]):
                if family.odd is not None:
                    cases.append(dataclasses.replace(family.case(family.odd(draws)), origin="odd"))
    return list({case.key: case for case in cases}.values())


def changes_from(shape: str, dtype: str | None, families: Sequence[str] | None) -> Options:
    """The options in a `--shape` such as `length=777,head_dim=96`, and in a `--dtype`."""
    if (shape or dtype) and not families:
        raise ValueError("--shape and --dtype need a family, as in `A7 --shape length=777`.")
    options: Options = {"dtype": dtype} if dtype else {}
    for item in shape.replace(",", " ").split():
        name, equals, value = item.partition("=")
        if not (name and equals and value):
            raise ValueError(
                f"Expected name=value in --shape, got {item!r}. Example: length=777,head_dim=96."
            )
        options[name] = int(value) if value.isdecimal() else value
    return options


def _try_out(family: Family, case: Case) -> None:
    """Raise now, and not in a worker, what our op has to say about a user's shape."""
    from fusedformer.kernels.offline.compiler import dry_run

    workload = family.build(case, Meta())
    if not workload.whole_model:
        with dry_run():
            workload.candidates[0].start("forward")(0)


def _check_changes(family: Family, changes: Options) -> None:
    words = {"dtype": tuple(DTYPES), **family.words}
    for name, value in changes.items():
        if name not in family.defaults:
            raise ValueError(
                f"{family.id} has no option {name!r}. Its options are {', '.join(family.defaults)}."
            )
        if name in words and value not in words[name]:
            raise ValueError(
                f"Expected {name} of {family.id} to be one of {', '.join(words[name])}, "
                f"got {value!r}."
            )
        if name not in words and not (isinstance(value, int) and value > 0):
            raise ValueError(f"Expected {name} to be a positive whole number, got {value!r}.")
