"""Compiles the driver and the engine with g++, into a cache that is keyed by all their inputs."""

import fcntl
import hashlib
import importlib.util
import os
import re
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).resolve().parent
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "fusedformer-simulator"

_COMPILER = ["g++", "-std=c++20", "-fPIC", "-Wall"]
_ENGINE_FLAGS = [
    *("-O2", "-ftree-vectorize", "-march=native", "-fno-math-errno", "-fvisibility=hidden"),
    *("-fno-strict-aliasing", "-fwrapv", "-Wno-psabi"),
    "-ffp-contract=off",  # Only the PTX says which products are fused.
]
_TORCH_LIBRARIES = ["torch_cuda", "c10_cuda", "torch_python", "caffe2_nvrtc"]


class BuildError(Exception):
    pass


def engine():
    """The path of the engine's library."""
    processor = re.search(r"(?m)^flags.*|\Z", Path("/proc/cpuinfo").read_text())[0]
    return _cached("engine", "engine.so", processor, _build_engine)


def driver():
    """The path of the stand-in for libcuda."""
    versions = [_package("torch") / "version.py", _package("triton") / "__init__.py"]
    return _cached("driver", "libcuda.so.1", "".join(map(Path.read_text, versions)), _build_driver)


def _cached(part, name, host, build):
    """Has `build` make the library, unless it was made from the same sources for this `host`."""
    sources = [Path(__file__), HERE / "tensor_map.h", *sorted((HERE / part).iterdir())]
    digest = hashlib.sha256(b"".join(map(Path.read_bytes, sources)) + host.encode())
    library = CACHE.absolute() / f"{part}-{digest.hexdigest()[:16]}" / name
    library.parent.mkdir(parents=True, exist_ok=True)
    with library.with_name("lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not library.exists():
            print(f"[simulator] building {library}", file=sys.stderr)
            partial = library.with_name("partial")
            build(partial)
            partial.rename(library)
    return library


def _build_engine(output):
    _compile(_as_one_source("engine"), *_ENGINE_FLAGS, "-shared", "-o", output)


def _build_driver(output):
    own = output.with_name("driver.o")
    # Newest first: Triton bundles an older CUDA's headers.
    headers = sorted(_package("nvidia").glob("*/include/cuda_runtime_api.h"), reverse=True)
    folders = [header.parent for header in headers] + [_triton_backend() / "include"]
    includes = [f"-isystem{folder}" for folder in folders]
    _compile(_as_one_source("driver"), "-O2", *includes, "-c", "-o", own)

    missing = _imported_functions() - set(_run("nm", "--defined-only", own).split())
    stubs = "\n".join(map(_stub, sorted(missing)))
    source = f'extern "C" {{\nint sim_blas_product();\n{stubs}\n}}'
    _compile(source, own, "-shared", "-Wl,-soname,libcuda.so.1", "-ldl", "-o", output)
    link = output.with_name("libcuda.so")  # Triton links its launchers against this name.
    link.unlink(missing_ok=True)
    link.symlink_to("libcuda.so.1")


def _imported_functions():
    """What PyTorch and Triton call in CUDA and cuBLAS, less what works without a device."""
    libraries = [_package("torch") / "lib" / f"lib{name}.so" for name in _TORCH_LIBRARIES]
    symbols = _run("nm", "-D", "--undefined-only", *filter(Path.exists, libraries))
    names = re.findall(r" (_*cu(?:da)?[A-Z]\w+|cublas\w+)", symbols)
    for source in _triton_backend().glob("driver.*"):
        names += re.findall(r"\bcu[A-Z]\w+", source.read_text())
    return {name for name in names if not name.startswith(("cuFile", "cudaGetError"))}


def _stub(name):
    is_product = re.match("cublas.*(gemm|gemv|dot)", name, re.IGNORECASE)
    return f"int {name}() {{ return {'sim_blas_product()' if is_product else 0}; }}"


def _as_one_source(part):
    """One translation unit compiles several times faster, and inlines across the files."""
    return "".join(f'#include "{path}"\n' for path in sorted((HERE / part).glob("*.cpp")))


def _compile(source, *arguments):
    _run(*_COMPILER, "-x", "c++", "-", "-x", "none", *arguments, stdin=source)


def _run(*command, stdin=None):
    try:
        return subprocess.check_output(command, input=stdin, text=True)
    except FileNotFoundError:
        raise BuildError(f"it needs `{command[0]}`, which is not on the PATH") from None
    except subprocess.CalledProcessError:
        raise BuildError(f"`{command[0]}` failed") from None


def _triton_backend():
    return _package("triton") / "backends" / "nvidia"


def _package(name):
    """A package's folder, found without importing it."""
    if (spec := importlib.util.find_spec(name)) is None:
        raise BuildError(f"it needs Triton and a CUDA build of PyTorch, and `{name}` is missing")
    return Path(next(iter(spec.submodule_search_locations)))
