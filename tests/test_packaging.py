"""The package imports lightly, and works however it was obtained."""

import os
import shutil
import site
import subprocess
import sys
import venv
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
SOURCES = ("kernels", "transformer", "benchmarks")


def run(*command, cwd=ROOT):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def copy_checkout(target, *, links):
    litter = shutil.ignore_patterns("__pycache__")
    for folder in (*SOURCES, "fusedformer"):
        shutil.copytree(ROOT / folder, target / folder, symlinks=True, ignore=litter)
    for name in ("pyproject.toml", "setup.py", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, target)
    for folder in () if links else SOURCES:
        (target / "fusedformer" / folder).unlink()
    return target


def test_kernels_does_not_shadow_the_hugging_face_package():
    assert not (ROOT / "kernels" / "__init__.py").exists()


def test_a_copy_without_links_imports_nothing_optional(tmp_path):
    program = """
import sys, torch
before = set(sys.modules)
import fusedformer.transformer
optional = {"typer", "rich", "matplotlib", "safetensors", "pydantic", "transformers"}
assert not optional & (set(sys.modules) - before)
tools = ("fusedformer.kernels.offline.", "fusedformer.benchmarks", "fusedformer.cli")
assert not [name for name in sys.modules if name.startswith(tools)]
assert not torch.cuda.is_initialized()
print(fusedformer.transformer.__file__)
"""
    copy = copy_checkout(tmp_path, links=False)
    assert run(sys.executable, "-c", program, cwd=copy).startswith(str(copy / "transformer"))


@pytest.mark.slow
def test_the_pytorch_path_needs_no_triton():
    program = """
import sys
sys.modules["triton"] = None
import torch, fusedformer as ff, fusedformer.cli
layer = torch.nn.TransformerEncoderLayer(16, 2, dropout=0.0)
x = torch.randn(5, 2, 16)
expected = layer(x)
assert ff.swap(layer).swapped
torch.testing.assert_close(layer(x), expected)
print(ff.attention(*[x[None]] * 3, causal=True).shape)
"""
    assert "[1, 5, 2, 16]" in run(sys.executable, "-c", program)


@pytest.mark.slow
def test_inspect_prints_each_kernel():
    command = ("inspect", "--arch", "90", "--only", "attention causal bf16 d64")
    table = run(sys.executable, "-m", "fusedformer", *command)
    assert table.count("wgmma") == 3 and "attention_backward_keys" in table


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_install_runs_bench_from_outside_the_checkout(tmp_path, source):
    checkout = copy_checkout(tmp_path / "checkout", links=True)
    environment = tmp_path / "environment"
    venv.create(environment, with_pip=True)
    pip = environment / "bin" / "pip"
    if source == "wheel":
        run(pip, "wheel", "--no-deps", "--wheel-dir", tmp_path, checkout)
        requirement = next(tmp_path.glob("*.whl"))
    else:
        author = ("-c", "user.name=test", "-c", "user.email=test@example.com")
        for arguments in (("init",), ("add", "."), (*author, "commit", "-m", "Snapshot")):
            run("git", *arguments, cwd=checkout)
        requirement = f"git+{checkout.as_uri()}"
    run(pip, "install", "--no-deps", requirement)
    shutil.rmtree(checkout)

    # The dependencies take gigabytes, so borrow them. Their `.pth` files, and so an editable
    # install of this project, stay out of sight.
    packages = next(environment.glob("lib/*/site-packages"))
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    where = "import fusedformer; print(fusedformer.__file__)"
    assert run(environment / "bin" / "python", "-c", where, cwd=tmp_path).startswith(str(packages))
    assert "attention" in run(environment / "bin" / "fusedformer", "bench", cwd=tmp_path).lower()
