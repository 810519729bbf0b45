"""`fusedformer train` and `fusedformer generate`, as a user runs them."""

import os
import re
import signal
import subprocess
import sys
import unicodedata
from pathlib import Path

import pytest
import safetensors.torch
import torch
from typer.testing import CliRunner

import fusedformer
from fusedformer.cli import app
from fusedformer.transformer.training import checkpoint as checkpoints
from fusedformer.transformer.training.checkpoint import load_checkpoint
from fusedformer.transformer.training.recipe import PRESETS, Recipe
from fusedformer.transformer.training.run import Run
from fusedformer.transformer.training.tasks import TranslationTask
from fusedformer.transformer.training.text import Words, read_pairs, words_of

TEXT = "".join(f"Zeile {n}: [bold]Grüße[/] 世界 :smile:\n" for n in range(30))
SOURCE = "one red cat\ntwo dogs, sleeping\n\na red dog.\n"
TARGET = "eine rote Katze\nzwei Hunde, schlafend\n\nein roter Hund.\n"
QUICK = "--eval-every 2 --eval-batches 2 --batch-size 4 --device cpu"
GPT = f"train gpt --data text.txt {QUICK}"
TRANSLATE = f"train encoder-decoder --source en.txt --target de.txt --preset tiny {QUICK}"
COPY = f"train encoder-decoder {QUICK}"


@pytest.fixture(autouse=True)
def _folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, text in (("text.txt", TEXT), ("en.txt", SOURCE), ("de.txt", TARGET)):
        Path(name).write_bytes(text.encode())


def invoke(command, *more, code=0):
    result = CliRunner().invoke(app, [*command.split(), *more], catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result.stdout


def losses(output):
    return [line for line in output.splitlines() if line.startswith("step ")]


def numbers(output):
    return [float(number) for number in re.findall(r"loss (\S+?),?\s", output)]


def files():
    return {path: path.read_bytes() for path in Path().iterdir()}


def refused(command, *more, match):
    before = files()
    with pytest.raises((ValueError, OSError), match=match):
        invoke(command, *more)
    assert files() == before


def process(*arguments):
    root = str(Path(fusedformer.__file__).parent.parent)
    environment = {
        **os.environ,
        "PYTHONPATH": root,
        "OMP_NUM_THREADS": "1",
        "PYTHONUNBUFFERED": "1",
    }
    command = [sys.executable, "-m", *" ".join(arguments).split()]
    return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True)


@pytest.mark.parametrize("flags", ["", pytest.param("--naive", marks=pytest.mark.slow)])
def test_the_published_losses(flags):
    path = os.environ.get("FUSEDFORMER_SHAKESPEARE")
    if not path:
        pytest.skip("set FUSEDFORMER_SHAKESPEARE to the path of tiny Shakespeare")
    output = invoke(f"train gpt --steps 101 {flags}", "--data", path)
    assert "209,729 parameters" in output
    # A GPU sums in another order, which may move the last digit.
    slack = 2e-4 if torch.cuda.is_available() else 0
    assert numbers(output) == pytest.approx([4.4116, 4.4022, 2.6568, 2.6670], rel=0, abs=slack)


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
    advance = Run.advance

    def interrupted(run):
        if run.step == 2:
            signal.raise_signal(signal.SIGINT)
        return advance(run)

    with monkeypatch.context() as patch:
        patch.setattr(Run, "advance", interrupted)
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


def test_a_crash_loses_only_the_steps_since_the_last_save(monkeypatch):
    whole = invoke(f"{GPT} --steps 6 --out whole")
    advance = Run.advance
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("fusedformer.cli.train._SECONDS_BETWEEN_SAVES", -1)
        patch.setattr(Run, "advance", lambda run: advance(run) / (1 // (run.step != 4)))
        invoke(f"{GPT} --steps 6 --out parts")
    assert losses(invoke("train gpt --resume parts --device cpu")) == losses(whole)[1:]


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
        (TRANSLATE, "de.txt", b"eins\nzwei\n", "misaligned: .*en.txt has 4 lines .* has 2"),
        (TRANSLATE, "de.txt", b"\n", "de.txt is empty"),
        (TRANSLATE, "de.txt", b"eins\n\n\nvier\n", "line 2 is blank in .*de.txt only"),
        (TRANSLATE, "de.txt", b"a " * 1025 + b"\nb\n\nc", "line 1 of .*de.txt has 1025"),
        ("train encoder-decoder --source en.txt", None, None, "two files"),
        ("train gpt --source en.txt", None, None, "--data FILE"),
        (f"{GPT} --out en.txt", None, None, "exists already"),
        (f"{GPT} --out en.txt/model", None, None, "Cannot write"),
        (f"{GPT} --steps 0", None, None, "steps to be at least 1"),
        (f"{GPT} --preset huge", None, None, "tiny, 10.8m"),
        (f"{GPT} --device tpu", None, None, "cpu, cuda or cuda:N"),
        (f"{GPT} --steps 9 --learning-rate 1e30", None, None, "diverged"),
        ("generate gone", None, None, "no checkpoint file gone"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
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


def test_generate_prints_what_the_naive_model_samples():
    invoke(f"{GPT} --steps 1")
    saved = load_checkpoint(Path("gpt.safetensors"))
    prompt, symbols = "[bold]Grüße[/] :smile:\n", saved.vocabularies[0]
    model = saved.model()
    torch.manual_seed(5)
    expected = model.generate(torch.tensor([[symbols.index(each) for each in prompt]]), 30)
    command = "generate gpt.safetensors --seed 5 --tokens 30 --device cpu --prompt"
    output = invoke(command, prompt.replace("\n", "\r\n"))
    assert output == "".join(symbols[index] for index in expected[0]) + "\n"


def test_a_translator_learns_its_sentences():
    invoke(f"{TRANSLATE} --steps 60".replace("--eval-every 2", ""))
    command = "generate encoder-decoder.safetensors"
    assert invoke(command, "--prompt", SOURCE) == TARGET
    refused(command, "--prompt", "one green cat", match="'green' is not in")
    refused(command, match="--prompt")


def test_words_keep_their_spacing_and_rare_ones_become_unknown():
    sentence = "Don't (re)do <s> 3.5% 世界!"
    words = Words.of([words_of(sentence)])
    assert words.decode(words.encode(words_of(f"  {sentence}\t"))) == sentence
    common = Words.of([words_of("a a b b c")], most=2)
    assert common.decode(common.encode(words_of("b c a"))) == "b <unk> a"


def test_only_newlines_separate_pairs():
    Path("en.txt").write_bytes("a\u2028b\x0cc\nd".encode())
    Path("de.txt").write_bytes(b"e\nf\n\n\n")
    assert len(read_pairs(Path("en.txt"), Path("de.txt"))) == 2


def test_an_epoch_has_every_training_pair_once_and_none_held_out():
    Path("en.txt").write_text("\n".join(f"w{n}" for n in range(120)))
    recipe = Recipe("encoder-decoder", batch_size=12)
    task, generator = TranslationTask(Path("en.txt"), Path("en.txt"), recipe), torch.Generator()
    seen = torch.cat([task.batch(step, generator).inputs[:, 0] for step in range(19)]).tolist()
    (held_out,) = dict(task.evaluation(generator))["val"]
    assert len({*seen[:114], *held_out.inputs[:, 0].tolist()}) == 120
    assert sorted(seen[:114]) == sorted(seen[114:])
    assert seen[:114] != seen[114:]


def test_the_base_preset_has_the_papers_schedule():
    for step in (1, 100, 4000, 50_000):
        expected = 512**-0.5 * min(step**-0.5, step * 4000**-1.5)
        assert PRESETS["encoder-decoder"]["base"].rate_at(step - 1) == pytest.approx(expected)


def test_the_large_preset_has_the_published_size():
    with torch.device("meta"):
        model = PRESETS["gpt"]["10.8m"].build([list(range(65))])
    assert sum(parameter.numel() for parameter in model.parameters()) == 10_788_929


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
