"""What a report says about a run."""

from collections import Counter, defaultdict

from fusedformer.benchmarks.cases.suite import FAMILIES
from fusedformer.benchmarks.core.records import Case, CaseResult, Measurement, Run, Work
from fusedformer.benchmarks.core.spec import NAIVE, OURS, Family
from fusedformer.benchmarks.core.verdicts import (
    STAGE_NAMES,
    Verdict,
    describe,
    fastest_peer,
    worst_first,
)
from fusedformer.benchmarks.report import units
from fusedformer.benchmarks.report.document import Cell, Part, Table, Tone

REHEARSAL = (
    "REHEARSAL ON A CPU: tiny sizes, timed on the PyTorch path. These times say nothing about "
    "the kernels, and no target is judged."
)
CONVENTIONS = (
    "Device time is one call within a replayed CUDA graph, on inputs rotated past L2; wall time is "
    "one eager call. Times are medians, and ± is the interquartile range. 'vs peer' is the "
    "speed-up over the fastest peer. FLOPs count visible scores only: 4 x head dim each forward, "
    "10 x backward. Error is the largest error against float64, as a share of what the accuracy "
    "rule allows."
)
_WORST_GAPS = 15
_ORIGINS = {"suite": "", "odd": " (odd size)", "user": " (your shape)"}
_OUTCOME_TONES: dict[str, Tone] = {"met": "good", "MISSED": "bad", "not judged": "faint"}


def title(run: Run) -> str:
    words = {"measurement": "benchmarks", "rehearsal": "rehearsal", "checks": "checks"}
    return f"fusedformer {words[run.kind]}" + (f": {run.name}" if run.name else "")


def heading(case: Case) -> str:
    name = f" {FAMILIES[case.family].name}" if case.family in FAMILIES else ""
    return f"{case.family}{name}: {case.shape}{_ORIGINS[case.origin]}"


def families(chosen: list[Family]) -> Table:
    table = Table("Benchmark families", ["id", "name", "work", "target", "options for --shape"])
    for family in chosen:
        targets = "; ".join(map(describe, family.targets))
        options = " ".join(
            f"{name}={'|'.join(family.words.get(name, [str(value)]))}"
            for name, value in family.defaults.items()
            if name != "dtype"
        )
        table.rows.append(
            [Cell(family.id, "strong"), family.name, family.summary, targets, options]
        )
    return table


def checks(run: Run) -> Table:
    table = Table(
        "Checks against float64: outputs and gradients",
        ["family", "case", ">error", "result"],
        notes=["Error is the largest error as a share of what the accuracy rule allows."],
    )
    for result in run.results:
        errors = [row.error for row in result.measurements if row.error is not None]
        outcome = Cell("FAILED", "bad") if result.problems else Cell("ok", "good")
        table.rows.append(
            [*heading(result.case).split(": ", 1), units.share(max(errors, default=None)), outcome]
        )
    return table


def problems(run: Run) -> list[Part]:
    rows = [(result, problem) for result in run.results for problem in result.problems]
    table = Table("Failures", ["case", "what went wrong"])
    table.rows += [[heading(result.case), Cell(problem, "bad")] for result, problem in rows]
    return [table] if rows else []


def summary(run: Run) -> list[Part]:
    """Failures, the widest gaps to the targets, and how each target fared."""
    parts = problems(run)
    if run.pending:
        parts.append(f"{len(run.pending)} of {len(run.plan)} cases have not run.")
    if run.kind != "measurement":
        return [REHEARSAL, *parts]
    verdicts = worst_first(run)
    missed = [verdict for verdict in verdicts if verdict.outcome == "MISSED"]
    gaps = _verdicts("Worst gaps", missed[:_WORST_GAPS])
    tally = Counter(verdict.outcome for verdict in verdicts)
    gaps.caption = ", ".join(f"{tally[word]} {word.lower()}" for word in _OUTCOME_TONES) + "."
    targets = _by_target(verdicts)
    absent: dict[str, set[str]] = defaultdict(set)
    for result in run.results:
        for row in result.measurements:
            if row.role == "peer" and row.status not in ("ok", "refused"):
                absent[f"{row.candidate} ({row.status})"].add(result.case.family)
    targets.notes += [
        f"Judged without {peer} in {', '.join(sorted(ids))}." for peer, ids in absent.items()
    ]
    if run.brief:
        targets.notes.append(
            "The quick run leaves out the peers that need torch.compile, so a target that is met "
            "here may be missed under --suite standard."
        )
    return [*parts, gaps, targets]


def every_verdict(run: Run) -> list[Part]:
    if run.kind != "measurement":
        return []
    return [_verdicts("Every verdict, worst gap first", worst_first(run))]


def _verdicts(title: str, verdicts: list[Verdict]) -> Table:
    columns = ["case", "interface", "target", ">measured", "against", "result"]
    table = Table(title, columns)
    for verdict in verdicts:
        case, tone = verdict.result.case, _OUTCOME_TONES[verdict.outcome]
        table.rows.append(
            [
                case.key + _ORIGINS[case.origin],
                verdict.candidate,
                describe(verdict.target),
                Cell(units.ratio(verdict.ratio), tone),
                verdict.rival or "",
                Cell(verdict.outcome, tone),
            ]
        )
    return table


def _by_target(verdicts: list[Verdict]) -> Table:
    """One row for each family's target, over all of its cases."""
    groups: dict[tuple[str, str], list[Verdict]] = defaultdict(list)
    for verdict in verdicts:
        if verdict.target in verdict.result.targets and verdict.candidate == OURS:
            groups[verdict.result.case.family, describe(verdict.target)].append(verdict)
    table = Table("Targets", ["id", "target", ">lowest", ">highest", "result"])
    for (family, target), group in sorted(groups.items()):
        ratios = [verdict.ratio for verdict in group if verdict.ratio is not None]
        tally = Counter(verdict.outcome for verdict in group)
        word = next(word for word in ("MISSED", "not judged", "met") if tally[word])
        outcome = Cell(f"{word} in {tally[word]} of {len(group)}", _OUTCOME_TONES[word])
        extremes = (units.ratio(pick(ratios, default=None)) for pick in (min, max))
        table.rows.append([family, target, *extremes, outcome])
    return table


def details(run: Run, result: CaseResult) -> Table:
    any_device = any(row.device for row in result.measurements)
    table = Table(
        heading(result.case),
        [
            *("pass", "candidate", ">device", ">wall", ">throughput", ">of ceiling", ">memory"),
            *(">launches", ">vs peer", ">vs naive", ">first call", ">error"),
        ],
        caption=" ".join(filter(None, [result.failure, result.note])),
        spare=["error", "first call", "of ceiling", *["wall"] * any_device, "launches", "vs naive"],
    )
    notes: dict[str, dict[str, None]] = defaultdict(dict)  # Who each note is about.
    for stage in result.work:
        rows = [row for row in result.measurements if row.stage == stage]
        rows.sort(key=lambda row: (not row.time, row.time.median if row.time else 0))
        for row in rows:
            label = (STAGE_NAMES[stage] if any_device else "step") if row is rows[0] else ""
            name = Cell(row.candidate, "strong" if row.role == "ours" else "")
            table.rows.append([label, name, *_figures(run, result, row, not any_device)])
            for note in row.notes:
                notes[note][row.candidate] = None
    table.notes = [f"{'; '.join(names)}: {note}" for note, names in notes.items()]
    return table


def setting(run: Run) -> Table:
    facts = {"command": run.command, "started": run.started, "seed": str(run.seed)}
    facts |= run.environment | {"kernel family": run.kernels or "as the tile table says"}
    if clocks := [result.clock_mhz for result in run.results if result.clock_mhz]:
        facts["SM clock after timing, MHz"] = f"{min(clocks)} to {max(clocks)}"
    if run.ceilings:
        for dtype, flops in run.ceilings.gemm_flops.items():
            facts[f"GEMM ceiling, {dtype}"] = f"{units.digits(flops / 1e12)} TFLOP/s"
        facts["copy ceiling"] = f"{units.digits(run.ceilings.copy_bytes / 1e9)} GB/s"
    return Table("Setting", ["what", "value"], [list(fact) for fact in facts.items()])


def _figures(run: Run, result: CaseResult, row: Measurement, whole_model: bool) -> list[Cell | str]:
    error = units.share(row.error)
    if row.status != "ok" or row.time is None:
        status = Cell(row.status, "bad" if row.role == "ours" else "faint")
        cells: list[Cell | str] = [*[""] * 9, error]
        cells[1 if whole_model else 0] = status
        return cells
    best = fastest_peer(result, row.stage)
    naive = [r for r in result.measurements if (r.candidate, r.stage) == (NAIVE, row.stage)]
    against_best, against_naive = (
        other.time.median / row.time.median if other and other.time else None
        for other in (best, next(iter(naive), None))
    )
    work = result.work[row.stage]
    if row.role == "ceiling":
        work, against_best, against_naive = Work(bytes=work.bytes), None, None
    tone: Tone = ""
    if row.role == "ours" and against_best:
        tone = "good" if against_best >= 1 else "bad"
    return [
        *(
            f"{units.seconds(t.median)} ±{t.spread:.0%}" if t else ""
            for t in (row.device, row.wall)
        ),
        *_throughput(run, result, work, row.time.median),
        units.size(row.peak_bytes) if row.role != "ceiling" else "",
        units.count(row.launches),
        Cell(units.ratio(against_best), tone),
        units.ratio(against_naive),
        units.seconds(row.first_call),
        error,
    ]


def _throughput(run: Run, result: CaseResult, work: Work, seconds: float) -> tuple[str, str]:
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
