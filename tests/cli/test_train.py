"""`fusedformer train`, as a user runs it."""

import itertools
import os
import re
import signal
import subprocess
import tempfile
import unicodedata
from functools import partial
from pathlib import Path

import pytest
import safetensors.torch
import torch

from fusedformer.transformer.training import checkpoint as checkpoints
from fusedformer.transformer.training import loop
from fusedformer.transformer.training.checkpoint import load_checkpoint
from fusedformer.transformer.training.recipe import PRESETS
from fusedformer.transformer.training.run import Run
from tests.cli.support import (
    COPY,
    GPT,
    QUICK,
    SOURCE,
    TEXT,
    TRANSLATE,
    invoke,
    losses,
    numbers,
    process,
    refused,
    sample_files,
)

__all__ = ["sample_files"]
pytestmark = pytest.mark.usefixtures("sample_files")


def interrupt_step_two(monkeypatch, number):
    """Send this process the signal `number` twice, in the middle of a step."""
    advance = Run.advance

    def interrupted(run):
        if run.step == 2:
            signal.raise_signal(number)
            signal.raise_signal(number)
        return advance(run)

    monkeypatch.setattr(Run, "advance", interrupted)


@pytest.fixture
def shakespeare():
    path = os.environ.get("FUSEDFORMER_SHAKESPEARE")
    return path or pytest.skip("set FUSEDFORMER_SHAKESPEARE to the path of tiny Shakespeare")


@pytest.mark.parametrize(
    "flags",
    [
        "--device cpu",
        pytest.param("--device cpu --naive", marks=pytest.mark.slow),
        pytest.param("--device cuda", marks=[pytest.mark.gpu, pytest.mark.hardware]),
    ],
)
def test_the_published_losses(flags, shakespeare):
    output = invoke(f"train gpt --steps 101 {flags}", "--data", shakespeare)
    assert "209,729 parameters" in output
    # A GPU sums in another order, which may move the last digit.
    slack = 2e-4 if "cuda" in flags else 0
    assert numbers(output) == pytest.approx([4.4116, 4.4022, 2.6568, 2.6670], rel=0, abs=slack)


@pytest.mark.gpu
def test_graphs_give_the_cpus_first_losses_on_shakespeare(shakespeare, launches, monkeypatch):
    replayed, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(
        torch.cuda.CUDAGraph, "replay", lambda graph: replayed.append(replay(graph))
    )
    command = "train gpt --steps 4 --eval-every 3 --eval-batches 1 --device"
    expected, found = (numbers(invoke(command, x, "--data", shakespeare)) for x in ("cpu", "cuda"))
    assert found == pytest.approx(expected, rel=0, abs=2e-4)
    assert found[2] < found[0] - 0.2
    assert len(replayed) == 3 + 3  # All steps and all evaluations but the first.
    assert {"attention_forward", "norm_backward", "softmax_loss"} <= {x.name for x in launches}


def test_the_default_text_needs_no_file():
    output = invoke(f"train gpt --steps 2 {QUICK}")
    assert "Running on the CPU: the PyTorch path" in output
    assert re.search(r"step 1: train loss \d\.\d{4}, val loss \d\.\d{4}\n", output)
    assert "tokens/s" in output
    assert len(invoke("generate gpt.safetensors --tokens 40")) == 41


@pytest.mark.parametrize("command", [GPT, f"{GPT} --rope", TRANSLATE, f"{COPY} --rope"])
def test_the_naive_flag_gives_the_same_losses(command):
    fused, naive = (invoke(f"{command} --steps 3 {flag}") for flag in ("", "--naive"))
    assert "naive PyTorch" in naive
    assert len(numbers(fused)) >= 2
    assert numbers(fused) == pytest.approx(numbers(naive), abs=2e-4)


@pytest.mark.parametrize("command", [GPT, f"{GPT} --naive", TRANSLATE, COPY])
def test_an_interrupt_resumes_to_the_same_losses_and_weights(command, monkeypatch):
    for presets in PRESETS.values():
        monkeypatch.setitem(presets["tiny"].shape, "dropout", 0.2)
    whole = invoke(f"{command} --steps 6 --out whole")
    with monkeypatch.context() as patch:
        interrupt_step_two(patch, signal.SIGINT)
        first = invoke(f"{command} --steps 6 --out parts", code=130)
    assert load_checkpoint(Path("parts")).step == 3
    second = invoke(first.splitlines()[-1].replace("fusedformer", ""), "--device", "cpu")
    assert losses(first) + losses(second) == losses(whole)
    torch.testing.assert_close(
        *map(safetensors.torch.load_file, ("whole", "parts")), rtol=0, atol=0
    )


def test_a_finished_run_goes_on_as_a_longer_one_would():
    whole = invoke(f"{GPT} --steps 7 --out whole")
    invoke(f"{GPT} --steps 4 --out parts")
    refused("train gpt --resume parts", match="larger --steps")
    assert losses(invoke(f"{GPT} --steps 7 --resume parts")) == losses(whole)[-2:]


def test_a_crash_inside_a_step_loses_only_the_steps_since_the_last_save(monkeypatch):
    whole = invoke(f"{GPT} --steps 6 --out whole")
    calls, step = itertools.count(), torch.optim.AdamW.step
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(loop, "_SECONDS_BETWEEN_SAVES", -1)
        patch.setattr(torch.optim.AdamW, "step", lambda self: (step(self), 1 / (next(calls) - 3)))
        invoke(f"{GPT} --steps 6 --out parts")
    assert losses(invoke("train gpt --resume parts --device cpu")) == losses(whole)[1:]


@pytest.mark.parametrize("name", ["SIGTERM", "SIGHUP", "SIGUSR1", "SIGXCPU"])
def test_a_signal_saves_before_it_ends_the_run(name, monkeypatch, request):
    number = getattr(signal, name)
    request.addfinalizer(partial(signal.signal, number, signal.signal(number, signal.SIG_DFL)))
    interrupt_step_two(monkeypatch, number)
    invoke(f"{GPT} --steps 6 --out parts", code=130)
    assert load_checkpoint(Path("parts")).step == 3


def test_under_nohup_a_closed_terminal_does_not_end_the_run(monkeypatch, request):
    before = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    request.addfinalizer(partial(signal.signal, signal.SIGHUP, before))
    interrupt_step_two(monkeypatch, signal.SIGHUP)
    invoke(f"{GPT} --steps 4 --out whole")
    assert load_checkpoint(Path("whole")).step == 4


@pytest.mark.slow
def test_ctrl_c_saves_when_it_has_also_ended_the_reader_of_the_output():
    command = f"fusedformer {GPT} --steps 100000 --eval-every 1 --out piped"
    with process(command, stderr=subprocess.PIPE) as running:
        for _ in range(4):
            running.stdout.readline()
        running.stdout.close()
        assert running.stderr.readline().startswith("step ")
        running.send_signal(signal.SIGINT)
        assert "--resume piped" in running.stderr.read()
    assert running.returncode == 130
    assert load_checkpoint(Path("piped")).step > 1


def test_an_error_between_steps_loses_none(monkeypatch):
    whole = invoke(f"{GPT} --steps 6 --out whole")
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Run, "exact_copies", lambda run: 1 / (run.step - 4))
        invoke(f"{GPT} --steps 6 --out parts")
    assert losses(invoke("train gpt --resume parts --device cpu")) == losses(whole)[2:]


def test_resuming_updates_a_private_checkpoint_through_a_link():
    target, link = Path("n" * 242), Path("link")
    invoke(f"{GPT} --steps 1 --out {target}")
    target.chmod(0o600)
    link.symlink_to(target)
    invoke("train gpt --resume link --steps 2 --device cpu")
    assert link.is_symlink()
    assert (load_checkpoint(target).step, target.stat().st_mode & 0o777) == (2, 0o600)


def test_a_run_whose_folder_has_gone_is_saved_elsewhere(monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(Run, "exact_copies", lambda run: Path("folder").touch())
    with pytest.raises(OSError, match="Cannot write folder/model") as raised:
        invoke(f"{GPT} --steps 2 --out folder/model")
    (rescued,) = tmp_path.glob("*/checkpoint.safetensors")
    assert f"saved to {rescued} instead" in str(raised.value)
    assert load_checkpoint(rescued).step == 2


@pytest.mark.parametrize("command", [GPT, TRANSLATE])
def test_windows_and_mac_files_give_the_same_result(command):
    clean = invoke(f"{command} --steps 2")
    for path in Path().glob("*.txt"):
        text = unicodedata.normalize("NFD", path.read_bytes().decode())
        path.write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    assert invoke(f"{command} --steps 2").splitlines()[:4] == clean.splitlines()[:4]
    assert len(list(Path().glob("*.safetensors"))) == 2


@pytest.mark.parametrize(
    ("command", "name", "content", "message"),
    [
        ("train gpt --data gone.txt", None, None, "no file .*gone.txt"),
        (GPT, "text.txt", b"x" * 320, "too short: it has 320 .* at least 321"),
        (GPT, "text.txt", b"", "too short"),
        (GPT, "text.txt", b"fine\ncaf\xe9 au lait" * 99, "line 2 has the byte 0xe9"),
        (GPT, "text.txt", TEXT.encode("utf-16"), "UTF-8"),
        (TRANSLATE, "en.txt", SOURCE.encode("utf-16-le"), "en.txt seems to be UTF-16"),
        (TRANSLATE, "de.txt", b"eins\nzwei\n", "misaligned: .*en.txt has 4 lines .* has 2"),
        (TRANSLATE, "de.txt", b"\n", "de.txt is empty"),
        (TRANSLATE, "de.txt", b"eins\n\n\nvier\n", "line 2 is blank in .*de.txt only"),
        (TRANSLATE, "de.txt", b"a " * 1025 + b"\nb\n\nc", "line 1 of .*de.txt has 1025"),
        ("train encoder-decoder --source en.txt", None, None, "two files"),
        ("train gpt --source en.txt", None, None, "--data FILE"),
        (f"{GPT} --out en.txt", None, None, "exists already"),
        (f"{GPT} --out en.txt/model", None, None, "Cannot write"),
        (f"{GPT} --out {'n' * 300}", None, None, "Cannot write .*too long"),
        (f"{GPT} --steps 0", None, None, "steps to be at least 1"),
        (f"{GPT} --preset huge", None, None, "tiny, 10.8m"),
        (f"{GPT} --device tpu", None, None, "cpu, cuda or cuda:N"),
        (f"{GPT} --steps 9 --learning-rate 1e30", None, None, "diverged"),
        ("generate gone", None, None, "no checkpoint file gone"),
    ],
    ids=lambda value: value[:99] if isinstance(value, str) else "",
)
def test_bad_input(command, name, content, message):
    if name:
        Path(name).write_bytes(content)
    refused(command, match=message)


def test_the_shortest_text_that_is_accepted_trains():
    Path("text.txt").write_bytes(TEXT[:321].encode())
    assert losses(invoke(f"{GPT} --steps 1"))


def test_bad_checkpoints_and_prompts(monkeypatch):
    invoke(f"{GPT} --steps 1 --out good")
    resume = "train gpt --steps 2 --resume"
    refused("generate good --prompt Zeile€", match=r"'€' \(U\+20AC\)")
    refused("train encoder-decoder --resume good", match="is of the gpt")
    refused(f"{resume} good --batch-size 5", match="batch_size 4, not 5")
    refused(f"{resume} good --preset 10.8m", match="another model")
    Path("text.txt").write_bytes(TEXT[::-1].encode())
    refused(f"{resume} good", match="other data")

    good = Path("good").read_bytes()
    for content, message in (
        (b"", "damaged"),
        (good[: len(good) // 2], "damaged"),
        (good[:-9000] + bytes([good[-9000] ^ 1]) + good[-8999:], "checksum"),
        (good.replace(b'step\\": 1}', b'step\\": 0}'), "checksum"),
        (safetensors.torch.save({"x": torch.ones(1)}), "no format version"),
    ):
        Path("bad").write_bytes(content)
        refused("generate bad", match=message)
        refused(f"{resume} bad", match=message)
    monkeypatch.setattr(checkpoints, "FORMAT_VERSION", "2")
    refused("generate good", match="format version 2, but good has '1'")


@pytest.mark.slow
def test_the_copy_task_reaches_exact_copies():
    assert "exact copies 100.0%" in invoke("train encoder-decoder")
    prompt = "3 1 4 1 5 9 2 6 10"
    assert invoke("generate encoder-decoder.safetensors --prompt", prompt) == prompt + "\n"


@pytest.mark.slow
@pytest.mark.parametrize("command", [GPT, COPY])
def test_torchrun_gives_one_processs_losses_also_after_an_interrupt(command):
    command = command.replace("--batch-size 4", "--batch-size 5")
    torchrun = "torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2"
    with process(torchrun, "-m fusedformer", command, "--steps 100000 --out shared") as running:
        first = "".join(running.stdout.readline() for _ in range(4))
        running.send_signal(signal.SIGINT)
        first += running.communicate(timeout=120)[0]
    assert first.count("in 2 processes") == 1
    steps = load_checkpoint(Path("shared")).step + 4
    with process(
        torchrun, "-m fusedformer", command, f"--steps {steps} --resume shared"
    ) as running:
        second = running.communicate(timeout=240)[0]
    assert running.returncode == 0
    alone = invoke(f"{command} --steps {steps}")
    assert numbers(first + second) == pytest.approx(numbers(alone), abs=1e-3)


@pytest.mark.gpu
@pytest.mark.parametrize("command", [GPT, COPY])
def test_the_gpu_gives_the_cpus_losses_and_resumes(command, launches):
    expected = invoke(f"{command} --steps 9")
    on_gpu = command.replace("cpu", "cuda")
    first = invoke(f"{on_gpu} --steps 5 --out parts")
    second = invoke(f"{on_gpu} --steps 9 --resume parts")
    assert numbers(first + second) == pytest.approx(numbers(expected), abs=1e-3)
    assert launches
