"""Sample files, and running the commands on them."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

import fusedformer
from fusedformer.cli import app

TEXT = "".join(f"Zeile {n}: [bold]Grüße[/] 世界 :smile:\n" for n in range(30))
SOURCE = "one red cat\ntwo dogs, sleeping\n\na red dog.\n"
TARGET = "eine rote Katze\nzwei Hunde, schlafend\n\nein roter Hund.\n"
QUICK = "--eval-every 2 --eval-batches 2 --batch-size 4 --device cpu"
GPT = f"train gpt --data text.txt {QUICK}"
TRANSLATE = f"train encoder-decoder --source en.txt --target de.txt --preset tiny {QUICK}"
COPY = f"train encoder-decoder {QUICK}"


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


def process(*arguments, **options):
    root = str(Path(fusedformer.__file__).parent.parent)
    environment = {
        **os.environ,
        "PYTHONPATH": root,
        "OMP_NUM_THREADS": "1",
    }
    command = [sys.executable, "-m", *" ".join(arguments).split()]
    return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True, **options)


@pytest.fixture
def sample_files(tmp_path, monkeypatch):
    """Work in a folder with a text and a pair of translations."""
    monkeypatch.chdir(tmp_path)
    for name, text in (("text.txt", TEXT), ("en.txt", SOURCE), ("de.txt", TARGET)):
        Path(name).write_bytes(text.encode())
