"""`tune`: its choices on a kernel that misbehaves to order, then the real kernels."""

from pathlib import Path

import pytest

from fusedformer.benchmarks.cases import suite
from fusedformer.benchmarks.core.device import Cpu, Gpu
from fusedformer.benchmarks.core.launches import fused_kernel_names
from fusedformer.benchmarks.core.records import Timing
from fusedformer.benchmarks.run.runner import Limits
from fusedformer.benchmarks.run.workers import Lost
from fusedformer.benchmarks.tune import entries, race, session
from fusedformer.benchmarks.tune.entries import Entry, Resources, compile_entry
from fusedformer.benchmarks.tune.search import Finding, find_searches, ragged_cases, store
from fusedformer.kernels import tiles
from fusedformer.kernels.attention.routing import TRITON
from fusedformer.kernels.offline.compiler import dry_run
from fusedformer.kernels.runtime import backend
from fusedformer.kernels.tiles import Tiles, Tunable
from tests.benchmarks import support

DEFAULT, FAST, NEAR, WRONG, SPILLS, TOO_BIG, BROKEN = (Tiles(n, 1, 1, 1) for n in range(1, 8))
ALIGNED_ONLY = Tiles(8, 1, 1, 1)
HANGING = [Tiles(n, 1, 1, 1, "hopper") for n in range(1, 5)]
SECONDS = {DEFAULT: 1.0, FAST: 0.5, NEAR: 0.99, WRONG: 0.1, ALIGNED_ONLY: 0.2}


class HungError(Exception):
    pass


class InThisProcess:
    def __init__(self, jobs, limit):
        pass

    def map(self, function, tasks, until):
        try:
            return [function(task) for task in tasks]
        except HungError:
            return [Lost("hung: nothing for 30 s")]

    def close(self):
        pass


@pytest.fixture(autouse=True)
def _own_tables(monkeypatch, tmp_path):
    monkeypatch.setenv("FUSEDFORMER_CACHE", str(tmp_path / "cache"))
    tiles.reload_tables()
    yield
    tiles.reload_tables()


@pytest.fixture
def search(monkeypatch, toy):
    """Search the given candidates; returns the finding, the tunable and the tiles that ran."""

    def run(*candidates):
        tunable, ran, clock = Tunable("toy", lambda *_: DEFAULT, lambda *_: candidates), [], [0.0]

        def kernel(x):
            chosen = tunable.tiles(90, "variant")
            ran.append(chosen)
            if chosen in HANGING:
                raise HungError
            clock[0] += SECONDS[chosen]
            wrong = chosen == WRONG or (chosen == ALIGNED_ONLY and len(x) % 2)
            return support.formula(x) * (1.01 if wrong else 1.0)

        def seconds(self, call):
            start = clock[0]
            call()
            return clock[0] - start

        outcomes = {
            SPILLS: Resources(True, 8),
            TOO_BIG: Resources(False, 0),
            BROKEN: "no",
        }
        monkeypatch.setitem(support.BEHAVIOURS, "fused", kernel)
        monkeypatch.setattr(Cpu, "wall_seconds", seconds)
        monkeypatch.setattr(race, "Pool", InThisProcess)
        monkeypatch.setattr(entries, "_latest", {})
        monkeypatch.setattr(
            entries, "compile_entry", lambda entry: outcomes.get(entry.tiles, Resources(True, 0))
        )
        searches = find_searches([toy.case({}), toy.case({"rows": 5})], 90)
        (finding,) = race.run_searches(searches, Cpu.torch_device, Limits(), small=True, say=print)
        return finding, tunable, ran

    return run


def test_the_fastest_correct_tiles_reach_the_launcher(search):
    finding, tunable, ran = search(WRONG, SPILLS, TOO_BIG, BROKEN, *HANGING, NEAR, FAST)
    assert finding.reasons == {
        "wrong": 1,
        "spills": 1,
        "does not fit": 1,
        "does not compile": 1,
        "hung": 2,
        "skipped": 2,
    }
    assert not {SPILLS, TOO_BIG, BROKEN, *HANGING[2:]} & set(ran)
    assert store(finding, tiles.user_table(90), {"device": "Invented"})
    assert tunable.tiles(90, "variant") == FAST


def test_tiles_that_are_wrong_on_ragged_lengths_do_not_win(search):
    finding, _, _ = search(ALIGNED_ONLY, FAST)
    assert finding.dropped[ALIGNED_ONLY].startswith("wrong: at rows=1 ")
    assert finding.best == FAST


@pytest.mark.parametrize("family", ["padded", "short", "packed", "long", "decode", "window"])
def test_ragged_cases_end_inside_a_tile_and_keep_the_variant(family):
    case = suite.FAMILIES[family].case({})
    odd, aligned = ragged_cases(case)
    assert odd.size("length") % 2 == 1
    assert aligned.size("length") % 8 == 0 != aligned.size("length") % 32
    keys = [
        {search.key for search in find_searches([each], 90) if not search.against_pytorch}
        for each in (case, odd, aligned)
    ]
    assert keys[0] <= keys[1] & keys[2]


def test_a_gain_within_the_noise_stores_nothing(search):
    finding, _, _ = search(NEAR)
    assert finding.best == DEFAULT
    assert not store(finding, tiles.user_table(90), {})
    assert not tiles.user_table(90).exists()
    finding.times[NEAR] = Timing(0.9, 0.2, 9)
    assert finding.best == DEFAULT


def test_stored_tiles_that_turn_out_wrong_give_way_to_the_default(search):
    tiles.update_table(tiles.user_table(90), {"toy": {"variant": WRONG}}, {})
    finding, tunable, _ = search()
    assert store(finding, tiles.user_table(90), {})
    assert tunable.tiles(90, "variant") == DEFAULT


def test_the_suite_reaches_each_kernel_once_per_variant():
    searches = find_searches(suite.plan(suite.select(["A", "N", "R", "F", "L"]), "quick"), 90)
    keys = [(search.kernel, search.variant) for search in searches]
    assert len(keys) == len(set(keys))
    assert {kernel for kernel, _ in keys} >= {
        *("attention_forward", "attention_decode", "attention_backward_short"),
        *("attention_backward_keys", "attention_backward_bias"),
        *("norm_forward", "norm_backward", "rope"),
    }
    assert {search.case.family for search in searches} >= {"swiglu", "bias-relu", "loss"}


def test_a_stored_hopper_entry_hides_no_portable_kernel_from_the_tuner():
    def find():
        searches = find_searches(suite.plan(suite.select(["long"]), "quick"), 90)
        return [search for search in searches if not search.against_pytorch]

    def launched(search, chosen):
        workload = suite.build(search.case, suite.META)
        with entries.using(Entry(search, chosen)), dry_run() as launches:
            workload.start(workload.candidates[0], "forward")()
        return [launch.name for launch in launches]

    first = find()
    assert [search.between_families for search in first] == [False] * 3 + [True] * 2
    hopper = first[3].candidates[1]
    tiles.update_table(tiles.user_table(90), {first[3].kernel: {first[3].variant: hopper}}, {})
    again = find()
    assert [search.kernel for search in again] == [search.kernel for search in first]
    assert again[3].present == hopper
    assert launched(again[0], again[0].default) == ["attention_forward"]
    assert launched(again[3], again[3].default) == ["attention_forward"]
    assert launched(again[3], hopper) == ["attention_hopper_forward"]


@pytest.mark.parametrize("family", ["padded", "fp32", "short", "packed", "bias", "long", "gqa"])
def test_pytorch_is_the_last_candidate_of_each_attention_variant(family):
    *kernels, route = find_searches([suite.FAMILIES[family].case({})], 90, most=1)
    assert not any(search.against_pytorch for search in kernels)
    assert (set(route.candidates), route.stage) == ({tiles.PYTORCH, TRITON}, "training")


@pytest.mark.parametrize("family", ["padded", "long"])
@pytest.mark.parametrize("winner", [tiles.PYTORCH, TRITON], ids=["pytorch", "triton"])
def test_the_winner_against_pytorch_is_stored_either_way_and_obeyed(family, winner):
    (route,) = find_searches([suite.FAMILIES[family].case({})], 90, "route")
    times = {each: Timing(1.0 if each == winner else 2.0, 0.0, 9) for each in route.candidates}
    assert store(Finding(route, times=times), tiles.user_table(90), {})
    assert tiles.read_table(tiles.user_table(90)) == {route.kernel: {route.variant: winner}}
    workload = suite.build(route.case, suite.META)
    with dry_run() as launches:
        workload.start(workload.candidate(route.interface), "forward")()
    assert bool(launches) == (winner == TRITON)


@pytest.mark.gpu
def test_each_side_of_the_race_against_pytorch_runs_its_own_kernels():
    case, device = support.tiny("short"), Gpu().torch_device
    (route,) = find_searches([case], backend.architecture(device), "route")
    for side in route.candidates:
        with fused_kernel_names() as launches:
            assert entries.try_entry(Entry(route, side, device, small=True)) > 0
            assert entries.try_ragged(Entry(route, side, device)) is None
        assert bool(launches) == (side == TRITON)


@pytest.mark.slow
def test_real_tiles_are_screened_by_compiling_them():
    plan = suite.plan(suite.select(["A8"]), "quick")
    (search,) = find_searches(plan, 86, "attention_decode")
    assert compile_entry(Entry(search, search.default)) == Resources(True, 0)
    assert not compile_entry(Entry(search, Tiles(16, 128, 8, 5))).fits
    assert compile_entry(Entry(search, Tiles(16, 128, 1, 1))).spills
    assert "power of 2" in compile_entry(Entry(search, Tiles(16, 48, 4, 1)))


@pytest.mark.slow
def test_a_dry_run_in_child_processes_writes_nothing(cli):
    options = ["--dry-run", "--shape", "pairing=half", "--candidates", 2, "--jobs", 1]
    outcome = cli("tune", "rope", *options)
    assert outcome.exit_code == 0
    assert "Searched 1 of 1 variants. DRY RUN" in outcome.output
    assert "none works" not in outcome.output
    assert not list(Path().iterdir())


def test_the_budget_ends_the_search(cli):
    outcome = cli("tune", "rope", "--rehearse", "--budget", 0)
    assert outcome.exit_code == 75
    assert "Searched 0 of" in outcome.output


def test_the_same_command_goes_on_where_it_stopped(cli, monkeypatch):
    def one_search(searches, *_, **__):
        searched.append(searches[0].key)
        yield Finding(searches[0], times={searches[0].default: Timing(1.0, 0.0, 2)})

    searched = []
    monkeypatch.setattr(session, "run_searches", one_search)
    assert cli("tune", "add-norm", "--dry-run", "--dtype", "bf16").exit_code == 75
    assert cli("tune", "norm", "--dry-run").exit_code == 75
    outcome = cli("tune", "add-norm", "--dry-run", "--dtype", "bf16")
    assert outcome.exit_code == 0
    assert "Searched 2 of 2" in outcome.output
    cli("tune", "add-norm", "--dry-run", "--dtype", "bf16")
    assert len(set(searched)) == 3
    assert searched[3] == searched[0], "a finished search can be repeated"


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ("", "Tuning needs a GPU"),
        ("M1 --dry-run", "single ops"),
        ("R1 --dry-run --kernel nothing", "no tunable kernel"),
    ],
)
def test_bad_input_says_what_to_do(cli, arguments, said):
    with pytest.raises(ValueError, match=said):
        cli("tune", *arguments.split())


def test_a_damaged_table_is_named_and_kept(cli):
    path = tiles.user_table(90)
    path.parent.mkdir()
    path.write_text("{")
    with pytest.raises(ValueError, match=r"tile table .*sm90\.json"):
        cli("tune", "--dry-run")
    assert path.read_text() == "{"


@pytest.mark.gpu
def test_on_the_gpu(cli):
    outcome = cli("tune", "rope", "--shape", "pairing=half", "--candidates", 3, "--timeout", 120)
    assert outcome.exit_code == 0
    assert "Searched 1 of 1" in outcome.output
    if Gpu().simulated:
        assert "SIMULATION" in outcome.output
        assert not list(Path().rglob("sm*.json"))
