"""Standings, the results file, the three forms of a report, and `compare`."""

import base64
import io
import itertools
import json
import re
import sys
from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree

import pytest
from rich.console import Console

from fusedformer.benchmarks.core import records, storage
from fusedformer.benchmarks.core.records import Target, Timing
from fusedformer.benchmarks.core.standings import judge, worst_first
from fusedformer.benchmarks.report import document, figures, plots, tables
from fusedformer.benchmarks.report.files import write_reports
from tests.benchmarks.support import invented, invented_run, row

AWKWARD = "[bold]a|b[/] <script>x</script> *c* $\\d$ :smile: \x1b[2J\n# e"


def contest(ours=1e-3, length=1024, **others):
    rows = [
        row("fusedformer", ours, **{"peak_bytes": 2**27} | others),
        row("SDPA cuDNN", 3e-3, peak_bytes=2**28),
        row("Flex", 1.5e-3, peak_bytes=2**29),
        row("SDPA flash", None, status="refused", notes=["Takes no mask."]),
        row("naive", 9e-3, peak_bytes=2**32),
    ]
    return invented(*rows, length=length)


def test_targets_are_judged_against_the_fastest_peer_or_the_one_named():
    result = contest()
    result.targets += [Target(2.5, "SDPA"), Target(2, metric="memory"), Target(3, "Liger")]
    result.measurements += [row("copy (kernel)", 1e-4), row("fusedformer swapped", 3e-3)]
    assert [(v.rival, v.ratio, v.outcome) for v in judge(result)] == [
        ("Flex", 1.5, "MISSED"),
        ("SDPA cuDNN", 3.0, "met"),
        ("SDPA cuDNN", 2.0, "met"),
        (None, None, "not judged"),
        ("Flex", 0.5, "MISSED"),
    ]


def test_backward_is_training_less_forward():
    rows = [row("fusedformer", 1, "forward"), row("fusedformer", 5)]
    rows += [row("copy", 1, "forward"), row("copy", 4)]
    (standing,) = judge(invented(*rows, targets=[Target(0.85, "copy", "backward")]))
    assert (standing.ratio, standing.outcome) == (0.75, "MISSED")


def test_a_wrong_result_meets_no_target_and_the_worst_gap_comes_first():
    run = invented_run(contest(1e-6, 1, status="wrong"), contest(5e-4, 2), contest(2e-3, 4))
    assert [standing.ratio for standing in worst_first(run)] == [0.75, 3.0, None]
    run.results[1].measurements.append(row("Liger", None, status="missing"))
    text = document.plain_text(tables.summary(run))
    assert "Judged without Liger (missing) in padded." in text
    assert "1 met, 1 missed, 1 not judged" in text
    assert re.search(r"Failures.*length=1 .*Worst gaps.*length=4 .*MISSED in 1 of 3", text, re.S)


def test_the_figures_of_a_case():
    run = invented_run(contest(2e-3))
    lines = document.plain_text([tables.details(run, run.results[0])]).splitlines()
    ours = next(line for line in lines if "fusedformer" in line)
    assert re.search(r"2.00 ms ±0%.*200 TFLOP/s +25% GEMM +128 MiB +0.75x +4.50x", ours)
    assert "Flex" in lines[lines.index(ours) - 1], "a loss puts ours below the winner"
    assert any(re.search("SDPA flash +refused", line) for line in lines)
    assert "SDPA flash: Takes no mask." in lines


def test_a_narrow_terminal_drops_columns_rather_than_folding_them():
    run, screen = invented_run(contest(first_call=2.0, error=0.5)), io.StringIO()
    document.show(Console(file=screen, width=72), [tables.details(run, run.results[0])])
    assert re.search(r"fusedformer +1.00 ms ±0% +400 TFLOP/s +128 MiB +1.50x", screen.getvalue())


@pytest.mark.parametrize("with_pydantic", [True, False])
def test_results_survive_a_round_trip(monkeypatch, with_pydantic):
    if not with_pydantic:
        monkeypatch.setitem(sys.modules, "pydantic", None)
    run = invented_run(contest(), name=AWKWARD)
    storage.save(run, Path("run.json"))
    assert storage.load(Path("run.json")) == run


@pytest.mark.parametrize(
    ("damage", "said"),
    [
        (lambda text: text[:200], "line"),
        (lambda text: "[]", "format version"),
        (lambda text: text.replace('"format_version": 2', '"format_version": 3'), "found 3"),
        (lambda text: text.replace('"median": 0.001,', '"median": "0.001",'), "median: .*number"),
        (lambda text: text.replace('"median": 0.001,', '"median": 0,'), "above zero"),
        (lambda text: text.replace('"plan"', '"nalp"'), "plan|nalp"),
        (lambda text: text.replace('"results"', '"lost"'), "lost"),
    ],
)
def test_a_damaged_results_file_is_named(damage, said):
    pytest.importorskip("pydantic")
    path = Path("run.json")
    storage.save(invented_run(contest()), path)
    path.write_text(damage(path.read_text()))
    with pytest.raises(ValueError, match=rf"run.json is not a readable results file.*({said})"):
        storage.load(path)


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.sources, self.text = set(), [], ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.sources += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def test_the_reports_are_self_contained_and_keep_names_as_text():
    run = invented_run(contest(), contest(length=2048), name=AWKWARD)
    run.results[0].measurements[2].candidate = run.environment["device"] = AWKWARD
    markdown, html = (path.read_text() for path in write_reports(run, Path("run.json")))
    literal = document.printable(AWKWARD)

    page = Page(html)
    assert "script" not in page.tags
    assert page.text.count(literal) >= 4
    assert len(page.sources) == 3
    for source in page.sources:
        svg = base64.b64decode(source.removeprefix("data:image/svg+xml;base64,"))
        assert ElementTree.fromstring(svg).tag.endswith("svg")

    from markdown_it import MarkdownIt  # Comes with rich.

    rendered = Page(MarkdownIt("commonmark").enable("table").render(markdown))
    assert not rendered.tags & {"script", "em", "a"}
    assert rendered.text.count(literal) >= 3

    screen = document.plain_text([AWKWARD, tables.setting(run)])
    assert screen.count(literal) == 2
    assert "\x1b" not in screen


def compare(cli, before, after, *options):
    for name, run in (("a.json", before), ("b.json", after)):
        storage.save(run, Path(name))
    return cli("compare", "a.json", "b.json", *options)


@pytest.mark.parametrize(
    ("after", "code", "said"),
    [
        (contest(1.02e-3), 0, "beyond the noise: 0"),
        (contest(1.08e-3), 1, r"device time +1.00 ms +1.08 ms +\+8% +REGRESSION"),
        (contest(1.08e-3, spread=0.1), 0, "beyond the noise: 0"),
        (contest(0.5e-3), 0, "-50% +better"),
        (contest(peak_bytes=2**28), 1, "peak memory +128 MiB +256 MiB"),
        (contest(None, status="wrong"), 1, "status +ok +wrong +REGRESSION"),
        (records.CaseResult(contest().case, failure="crashed"), 1, "ok +crashed +REGRESSION"),
    ],
)
def test_compare(cli, after, code, said):
    outcome = compare(cli, invented_run(contest()), invented_run(after))
    assert outcome.exit_code == code
    assert re.search(said, outcome.output)


def test_compare_shows_but_forgives_a_slower_peer_and_lists_what_differs(cli):
    after = invented_run(contest(1.08e-3), name=AWKWARD)
    after.results[0].measurements[1] = row("SDPA cuDNN", 6e-3)
    after.environment["device"] = "Another"
    outcome = compare(cli, invented_run(contest(), contest(length=7)), after, "--threshold", 10)
    assert outcome.exit_code == 0
    for words in (
        "not ours",
        "device: Invented, then Another",
        "Only in the first run: padded length=7",
    ):
        assert words in outcome.output


def test_compare_refuses_what_cannot_be_compared(cli):
    with pytest.raises(ValueError, match="no case in common"):
        compare(cli, invented_run(contest()), invented_run(contest(length=7)))


@pytest.mark.parametrize("kind", ["dry run", "simulation"])
def test_only_real_measurements_are_compared_judged_or_kept_as_results(cli, kind):
    real, fast, slow = (
        invented_run(contest(seconds, peak_bytes=int(seconds * 1e12)))
        for seconds in (1e-3, 1e-3, 9e-3)
    )
    fast.kind = slow.kind = kind
    for pair in ((fast, slow), (real, slow), (fast, real)):
        outcome = compare(cli, *pair)
        assert outcome.exit_code == 0
        assert "only the checks were compared" in outcome.output and " ms" not in outcome.output
    broken = invented_run(contest(None, status="wrong"))
    broken.kind = kind
    assert compare(cli, fast, broken).exit_code == 1
    with pytest.raises(ValueError, match="only results measured on a GPU"):
        storage.save(slow, Path("benchmarks/results/run.json"))
    for path in write_reports(slow, Path("run.json")):
        assert "no target is judged" in path.read_text()
        assert "MISSED" not in path.read_text()


def test_a_single_shape_is_bars_and_no_legend_covers_data(monkeypatch):
    single = contest()
    single.case = single.case.changed(head_dim=128)
    drawn = {}
    monkeypatch.setattr(figures, "picture", lambda title, figure, _: drawn.update({title: figure}))
    plots.pictures(invented_run(contest(), contest(length=2048), single))
    (bars,), (sweep,) = drawn["Single shapes"].axes, drawn["Throughput against length"].axes
    assert [bar.get_width() for bar in bars.patches] == pytest.approx([1, 1 / 1.5, 1 / 3, 1 / 9])
    assert all(len(line.get_xdata()) == 2 for line in sweep.lines)
    for figure in drawn.values():
        figure.draw_without_rendering()
        assert not any(axes.get_legend() for axes in figure.axes)
        for legend, axes in itertools.product(figure.legends, figure.axes):
            assert not legend.get_window_extent().overlaps(axes.get_window_extent())


def test_host_time_stands_beside_stock_and_liger():
    rows = [
        row(name, None, host=Timing(2 * seconds, 0.0, 9, best=seconds), launches=count)
        for name, seconds, count in (
            ("fusedformer", 2e-3, 7),
            ("stock", 4e-3, 50),
            ("Liger", 3e-3, 9),
        )
    ]
    rows[0].replaces = "stock"
    run = invented_run(invented(*rows, targets=[Target(1.0, "stock", metric="host")]))
    run.kind = "simulation"
    text = document.plain_text(tables.summary(run))
    assert re.search(r"4.00 ms +2.00 ms +0.50x +3.00 ms +0.75x +50, 7", text)
    assert "Host time on a simulated GPU" in text and "assumed 3.50 µs" in text


def test_committed_results_were_measured_on_a_gpu():
    folder = Path(records.__file__).resolve().parents[1] / "results"
    kinds = {json.loads(path.read_text())["kind"] for path in folder.glob("*.json")}
    assert kinds <= {"measurement"}
