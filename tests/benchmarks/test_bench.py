"""`fusedformer bench` and `pytest benchmarks`, end to end."""

import dataclasses
import re
import subprocess
import sys
from pathlib import Path

import pytest

from fusedformer.benchmarks.cases.suite import FAMILIES
from fusedformer.benchmarks.core import storage
from fusedformer.benchmarks.core.device import Gpu
from fusedformer.benchmarks.run import session
from tests.benchmarks.support import rows_of

ROOT = Path(__file__).parents[2]


@pytest.mark.slow
def test_with_no_arguments_it_checks_every_kernel_and_both_models(cli, launches):
    outcome = cli("bench")
    assert outcome.exit_code == 0, outcome.output
    assert "22 of 22 checks passed. Timing needs a GPU" in outcome.output
    assert "model=gpt" in outcome.output
    assert "model=encoder-decoder" in outcome.output
    names = " ".join({launch.name for launch in launches})
    for word in ("attention_forward", "attention_backward", "bias", "norm", "rope", "loss"):
        assert word in names
    assert not list(Path().iterdir())


def test_a_failed_check_exits_with_1(cli, toy):
    outcome = cli("bench", "toy", "--shape", "ours=scaled")
    assert outcome.exit_code == 1
    assert re.search(r"FAILED.*wrong.*0 of 1 checks passed", outcome.output, re.S)


def test_list(cli):
    listing = cli("bench", "--list").output
    assert all(re.search(rf"{f.name} +{f.id}", listing) for f in FAMILIES.values())
    assert "1.05x SDPA cuDNN" in listing


def test_a_dry_run_of_the_users_own_shape_is_labelled_everywhere(cli):
    options = ["--shape", "rows=3,width=40", "--dtype", "fp16", "--name", "[red]mine"]
    options += ["--kernels", "portable"]
    outcome = cli("bench", "norm", "--rehearse", "--suite", "quick", *options)
    assert outcome.exit_code == 0
    assert "rows=3 width=40 kind=layer dtype=fp16 (your shape)" in outcome.output
    assert "Ran norm_forward." in outcome.output
    files = sorted(Path("fusedformer-results").iterdir())
    assert [(path.name[:7], path.suffix) for path in files] == [
        ("dry-run", suffix) for suffix in (".html", ".json", ".md")
    ]
    for text in (outcome.output, files[0].read_text(), files[2].read_text()):
        assert "DRY RUN" in text
        assert "MISSED" not in text
    run = storage.load(files[1])
    assert (run.kind, run.name) == ("dry run", "[red]mine")
    assert {"device", "torch", "triton", "commit"} <= set(run.environment)


def test_an_interrupted_run_keeps_its_results_and_resumes(cli, toy, monkeypatch):
    def interrupted(*arguments):
        yield next(run_cases(*arguments))
        raise KeyboardInterrupt

    run_cases = session.run_cases
    with monkeypatch.context() as patch:
        patch.setattr(session, "run_cases", interrupted)
        outcome = cli("bench", "toy", "--dry-run", "--output", "my run.json")
    assert outcome.exit_code != 0
    assert "fusedformer bench --resume 'my run.json'" in outcome.output
    assert "1 of 2 cases have not run" in Path("my run.md").read_text()
    first = storage.load(Path("my run.json")).results

    assert cli("bench", "--resume", "my run.json").exit_code == 0
    run = storage.load(Path("my run.json"))
    assert (run.results[:1], len(run.results), run.pending) == (first, 2, [])

    Path("my run.md").unlink()
    cli("bench", "--report", "my run.json")
    assert "rows=5" in Path("my run.md").read_text()


def test_a_run_is_neither_overwritten_nor_resumed_elsewhere(cli, toy):
    start = "bench", "toy", "--dry-run", "--budget", 0, "--output", "run.json"
    outcome = cli(*start)
    assert outcome.exit_code == 75
    assert "2 of 2 cases have not run" in outcome.output
    with pytest.raises(ValueError, match=r"run\.json exists"):
        cli(*start)
    run = storage.load(Path("run.json"))
    run.environment["device"] = "Another"
    storage.save(run, Path("run.json"))
    with pytest.raises(ValueError, match="started with device Another"):
        cli("bench", "--resume", "run.json")


def test_a_family_without_its_package_says_so(cli, toy, monkeypatch):
    needy = dataclasses.replace(FAMILIES["transformers"], needs="not_installed")
    monkeypatch.setitem(FAMILIES, "transformers", needy)
    outcome = cli("bench", "toy", "M5")
    assert outcome.exit_code == 0
    assert "transformers is left out: it needs `pip install not_installed`" in outcome.output


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ("A99", r"no benchmark family 'A99'. Choose from padded \(A1\)"),
        ("long --shape mask=causal,q_length=200", "q_length to be at most"),
        ("short --shape level=module,kv_heads=1", "level=module takes no kv_heads"),
        ("padded --shape dropout=100", "percent"),
        ("H2 --shape model=bert,mode=decoding", "for decoding"),
        ("long --batch 4 --length 16384", "would take it over 120 s"),
        ("--from-model gpt --shape heads=2", "Leave out heads"),
        ("long --loss", "needs --from-model"),
        ("M1 --peer math:sin", "single op"),
        ("long --peer math:absent --dry-run", "absent"),
        ("--dtype fp16", "need a family"),
        ("A7 --shape 777", "Expected name=value"),
        ("A7 --shape width=3", "long has no option 'width'. Its options are batch"),
        ("A7 --shape length=0", "positive whole number"),
        ("A7 --shape length=-4", "positive whole number"),
        ("A7 --shape mask=some", "one of causal, full"),
        ("A8 --shape heads=5", "kv_heads to divide"),
        ("A7 --shape head_dim=300", "256"),
        ("M1 --dtype fp16", "one of bf16, fp32"),
        ("M5 --suite quick", "Use --suite standard"),
        ("--kernels hopper", "compute capability 9.0"),
        ("--output run.json", "no results to write without a GPU"),
        ("A1 --resume run.json", "take the cases"),
        ("N1 --dry-run --output benchmarks/results", "only results measured on a GPU"),
    ],
)
def test_bad_input_says_what_to_do(cli, arguments, said):
    with pytest.raises(ValueError, match=said):
        cli("bench", *arguments.split())
    assert not list(Path().iterdir())


@pytest.mark.slow
def test_pytest_runs_the_same_cases_and_stores_no_dry_run(tmp_path, monkeypatch):
    monkeypatch.delenv("PYTEST_XDIST_WORKER", raising=False)  # It switches pytest-benchmark off.

    def run(*options):
        command = [sys.executable, "-m", "pytest", "benchmarks", "-k", "N2", *options]
        return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)

    done = run("-p", "no:cacheprovider")
    assert done.returncode == 0, done.stdout
    assert re.search(
        r"add-norm rows=9 .*training \((DRY RUN|SIMULATION)\).*ATen", done.stdout, re.S
    )
    assert "not stored" in run("--benchmark-save=mine", f"--benchmark-storage={tmp_path}").stderr


@pytest.mark.gpu
def test_on_the_simulator_it_goes_through_checks_peers_timing_and_reports(cli):
    if not Gpu().simulated:
        pytest.skip("needs the simulated GPU")
    outcome = cli("bench", "--output", "run.json")
    assert outcome.exit_code == 0, outcome.output
    run = storage.load(Path("run.json"))
    assert (run.kind, len(run.results), run.pending) == ("simulation", 22, [])
    for result in run.results:
        assert all(row.error <= 1 and row.peak_bytes for row in rows_of(result, "fusedformer"))
        assert {"ours", "peer"} <= {row.role for row in result.measurements if row.seconds}
    for text in (outcome.output, Path("run.md").read_text(), Path("run.html").read_text()):
        assert "SIMULATED GPU" in text
        assert "MISSED" not in text
    with pytest.raises(ValueError, match="this is a simulation"):
        cli("bench", "--output", "benchmarks/results")


@pytest.mark.gpu
@pytest.mark.hardware
def test_a_measurement_in_a_child_process(cli):
    assert cli("bench", "N2", "--suite", "quick", "--output", "run.json").exit_code == 0
    run = storage.load(Path("run.json"))
    assert run.kind == "measurement"
    assert 1e11 < run.ceilings.copy_bytes < 2e13
