"""What a report says about a run."""

import math
from collections import Counter, defaultdict

from fusedformer.benchmarks.core.records import BenchRun, Case, CaseResult, Kind, Measurement, Work
from fusedformer.benchmarks.core.spec import NAIVE, OURS, Family
from fusedformer.benchmarks.core.standings import (
    STAGE_NAMES,
    Standing,
    describe,
    fastest_peer,
    worst_first,
)
from fusedformer.benchmarks.report import side_by_side, units
from fusedformer.benchmarks.report.document import Cell, Part, Table, Tone

DISCLAIMERS: dict[Kind, str] = {
    "dry run": "DRY RUN: tiny sizes, and without a GPU the PyTorch path. These times say nothing "
    "about the kernels, and no target is judged.",
    "simulation": "SIMULATED GPU: device and wall times are made up, and no target is judged.",
}
CONVENTIONS = (
    "Device time is one call within a replayed CUDA graph, on inputs rotated past L2; wall time is "
    "one eager call; host time is the least CPU time that queued it. The others are medians, and ± "
    "is the interquartile range. 'vs peer' is the speed-up over the fastest peer. FLOPs count "
    "visible scores only: 4 x head dim each forward, 10 x backward. Error is the largest error "
    "against float64, as a share of what the accuracy rule allows."
)
_WORST_GAPS = 15
_FIGURE_OF_METRIC = {"device": 0, "wall": 1, "host": 2, "memory": 5}
_ORIGINS = {"suite": "", "odd": " (odd size)", "user": " (your shape)"}
_OUTCOME_TONES: dict[str, Tone] = {"met": "good", "MISSED": "bad", "not judged": "faint"}


def title(run: BenchRun) -> str:
    what = "benchmarks" if run.kind == "measurement" else run.kind
    return f"fusedformer {what}" + (f": {run.name}" if run.name else "")


def opening(run: BenchRun) -> str:
    if run.kind == "checks":
        return "No CUDA GPU here, so the kernels run at small sizes in Triton's interpreter."
    setting = "{device}, torch {torch}, Triton {triton}"
    return DISCLAIMERS.get(run.kind) or setting.format_map(run.environment)


def heading(case: Case) -> str:
    return f"{case.family}: {case.shape}{_ORIGINS[case.origin]}"


def families(chosen: list[Family]) -> Table:
    table = Table("Benchmark families", ["name", "id", "work", "target", "options for --shape"])
    for family in chosen:
        targets = "; ".join(map(describe, family.targets))
        defaults = dict.fromkeys(family.optional, "N") | family.defaults
        options = " ".join(
            f"{name}={'|'.join(family.words.get(name, [str(defaults[name])]))}"
            for name in dict.fromkeys([*family.defaults, *family.optional])
            if name != "dtype"
        )
        table.rows.append(
            [Cell(family.name, "strong"), family.id, family.summary, targets, options]
        )
    return table


def _checks(run: BenchRun) -> list[Part]:
    table = Table(
        "Checks against float64: outputs and gradients",
        ["family", "case", "your peer", ">error", "result"],
        notes=["Error is the largest error as a share of what the accuracy rule allows."],
    )
    for result in run.results:
        ours = [row for row in result.measurements if row.role == "ours"]
        error = max((row.error for row in ours if row.error is not None), default=None)
        failed = result.failure or any(row.is_problem for row in ours)
        outcome = Cell("FAILED", "bad") if failed else Cell("ok", "good")
        table.rows.append([*heading(result.case).split(": ", 1), "", units.share(error), outcome])
        for row in (row for row in result.measurements if row.role == "user"):
            outcome = Cell(row.status, "bad" if row.is_problem else "")
            table.rows.append(["", "", row.candidate, units.share(row.error), outcome])
            if row.status == "refused":
                table.notes.append(f"{row.candidate}, {result.case.family}: {row.notes[-1]}")
    passed = sum(not result.problems for result in run.results)
    tally = f"{passed} of {len(run.plan)} checks passed. Timing needs a GPU: nothing was timed."
    return [table, *problems(run), "", tally]


def problems(run: BenchRun) -> list[Part]:
    rows = [(result, problem) for result in run.results for problem in result.problems]
    table = Table("Failures", ["case", "what went wrong"])
    table.rows += [[heading(result.case), Cell(problem, "bad")] for result, problem in rows]
    table.rows += [["all", Cell(f"{peer} refused every case.", "bad")] for peer in run.idle_peers]
    return [table] if table.rows else []


def summary(run: BenchRun) -> list[Part]:
    """Failures, the widest gaps to the targets, and how each target fared."""
    if run.kind == "checks":
        return _checks(run)
    parts = [*side_by_side.tables(run), *problems(run)]
    if run.pending:
        parts.append(f"{len(run.pending)} of {len(run.plan)} cases have not run.")
    if run.kind != "measurement":
        checked = any(row.error is not None for it in run.results for row in it.measurements)
        return [DISCLAIMERS[run.kind], *["No values were checked."] * (not checked), *parts]
    standings = worst_first(run)
    missed = [standing for standing in standings if standing.outcome == "MISSED"]
    gaps = _standings("Worst gaps", missed[:_WORST_GAPS])
    tally = Counter(standing.outcome for standing in standings)
    gaps.caption = ", ".join(f"{tally[word]} {word.lower()}" for word in _OUTCOME_TONES) + "."
    targets = _by_target(standings)
    absent: dict[str, set[str]] = defaultdict(set)
    for result in run.results:
        for row in result.measurements:
            if row.is_peer and row.status not in ("ok", "refused"):
                absent[f"{row.candidate} ({row.status})"].add(result.case.family)
    targets.notes += [
        f"Judged without {peer} in {', '.join(sorted(names))}." for peer, names in absent.items()
    ]
    if run.brief:
        targets.notes.append(
            "The quick run leaves out the peers that need torch.compile, so a target that is met "
            "here may be missed under --suite standard."
        )
    return [*parts, gaps, targets]


def every_standing(run: BenchRun) -> list[Part]:
    if run.kind != "measurement":
        return []
    return [_standings("Every target and case, worst gap first", worst_first(run))]


def _standings(title: str, standings: list[Standing]) -> Table:
    columns = ["case", "interface", "target", ">measured", "against", "result"]
    table = Table(title, columns)
    for standing in standings:
        case, tone = standing.result.case, _OUTCOME_TONES[standing.outcome]
        table.rows.append(
            [
                case.key + _ORIGINS[case.origin],
                standing.candidate,
                describe(standing.target),
                Cell(units.ratio(standing.ratio), tone),
                standing.rival or "",
                Cell(standing.outcome, tone),
            ]
        )
    return table


def _by_target(standings: list[Standing]) -> Table:
    """One row for each family's target, over all of its cases."""
    groups: dict[tuple[str, str], list[Standing]] = defaultdict(list)
    for standing in standings:
        if standing.target in standing.result.targets and standing.candidate == OURS:
            groups[standing.result.case.family, describe(standing.target)].append(standing)
    table = Table("Targets", ["family", "target", ">lowest", ">highest", "result"])
    for (family, target), group in sorted(groups.items()):
        ratios = [standing.ratio for standing in group if standing.ratio is not None]
        tally = Counter(standing.outcome for standing in group)
        word = next(word for word in ("MISSED", "not judged", "met") if tally[word])
        outcome = Cell(f"{word} in {tally[word]} of {len(group)}", _OUTCOME_TONES[word])
        extremes = (units.ratio(pick(ratios, default=None)) for pick in (min, max))
        table.rows.append([family, target, *extremes, outcome])
    return table


def details(run: BenchRun, result: CaseResult) -> Table:
    any_device = any(row.device for row in result.measurements)
    table = Table(
        heading(result.case) + ("" if run.kind == "measurement" else f" [{run.kind}]"),
        [
            *("pass", "candidate", ">device", ">wall", ">host", ">throughput", ">of ceiling"),
            *(">memory", ">launches", ">vs peer", ">vs naive", ">first call", ">error"),
        ],
        caption=" ".join(filter(None, [result.failure, result.note])),
        spare=["error", "first call", "of ceiling", *["wall"] * any_device, "launches", "vs naive"],
    )
    notes: dict[str, dict[str, None]] = defaultdict(dict)  # Who each note is about.
    for stage in result.work:
        rows = [row for row in result.measurements if row.stage == stage]
        rows.sort(key=lambda row: row.seconds or math.inf)
        for row in rows:
            label = STAGE_NAMES[stage] if row is rows[0] else ""
            name = Cell(row.candidate, "strong" if row.role == "ours" else "")
            table.rows.append([label, name, *_figures(run, result, row)])
            for note in row.notes:
                notes[note][row.candidate] = None
    table.notes = [f"{'; '.join(names)}: {note}" for note, names in notes.items()]
    return table


def setting(run: BenchRun) -> Table:
    facts = {"command": run.command, "started": run.started, "seed": str(run.seed)}
    facts |= run.environment | {"kernel family": run.kernels or "as the tile table says"}
    if clocks := [result.clock_mhz for result in run.results if result.clock_mhz]:
        facts["SM clock after timing, MHz"] = f"{min(clocks)} to {max(clocks)}"
    if run.ceilings:
        for dtype, flops in run.ceilings.gemm_flops.items():
            facts[f"GEMM ceiling, {dtype}"] = f"{units.digits(flops / 1e12)} TFLOP/s"
        facts["copy ceiling"] = f"{units.digits(run.ceilings.copy_bytes / 1e9)} GB/s"
    return Table("Setting", ["what", "value"], [list(fact) for fact in facts.items()])


def _figures(run: BenchRun, result: CaseResult, row: Measurement) -> list[Cell | str]:
    error = units.share(row.error)
    if row.status != "ok":
        cells: list[Cell | str] = [*[""] * 10, error]
        status = Cell(row.status, "bad" if row.is_problem else "faint")
        cells[_FIGURE_OF_METRIC[result.metric]] = status
        return cells
    work = result.work[row.stage]
    naive = [r for r in result.measurements if (r.candidate, r.stage) == (NAIVE, row.stage)]
    against_best, against_naive = (
        other.seconds / row.seconds if row.seconds and other and other.seconds else None
        for other in (fastest_peer(result, row.stage), next(iter(naive), None))
    )
    if row.role == "ceiling":
        work, against_best, against_naive = Work(bytes=work.bytes), None, None
    tone: Tone = ""
    if row.role == "ours" and against_best and run.kind == "measurement":
        tone = "good" if against_best >= 1 else "bad"
    busy = row.device or row.wall
    return [
        *(
            f"{units.seconds(t.median)} ±{t.spread:.0%}" if t else ""
            for t in (row.device, row.wall)
        ),
        units.seconds(row.host.best if row.host else None),
        *(_throughput(run, result, work, busy.median) if busy else ("", "")),
        units.size(row.peak_bytes) if row.role != "ceiling" else "",
        units.count(row.launches),
        Cell(units.ratio(against_best), tone),
        units.ratio(against_naive),
        units.seconds(row.first_call),
        error,
    ]


def _throughput(run: BenchRun, result: CaseResult, work: Work, seconds: float) -> tuple[str, str]:
    """The rate, and its share of whichever ceiling it is nearer to."""
    if work.tokens:
        return f"{units.digits(work.tokens / seconds)} tokens/s", ""
    flops, moved = work.flops / seconds, work.bytes / seconds
    rate = f"{units.digits(moved / 1e9)} GB/s"
    if work.flops and result.last_stage == "training":  # Decoding is all about bandwidth.
        rate = f"{units.digits(flops / 1e12)} TFLOP/s"
    if run.ceilings is None:
        return rate, ""
    share, ceiling = max(
        (flops / run.ceilings.gemm_flops[result.case.word("dtype")], "GEMM"),
        (moved / run.ceilings.copy_bytes, "copy"),
    )
    return rate, f"{units.share(share)} {ceiling}"
