"""Run what Triton's compiler makes of a kernel, on NumPy: `pytest --compiled-ir`.

Triton's interpreter runs a kernel's Python source, so it never sees specialised arguments, constant
folding or the front end's own faults. This runs the Triton IR from which the GPU code is generated.
"""

import functools
import itertools

import numpy as np
from triton._C.libtriton import ir
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import create_function_from_signature

from tests.compiled_ir.program import Program
from tests.compiled_ir.syntax import parse_kernel

TARGET = GPUTarget("cuda", 90, 32)
BACKEND = make_backend(TARGET)
SCALARS = {"fp32": np.float32, "i32": np.int32, "i64": np.int64, "u1": np.bool_}

_variants = {}


@functools.cache
def _binder(kernel):
    return create_function_from_signature(kernel.signature, kernel.params, BACKEND)


def _compile(launch, bound, specialisation, options):
    options, signature, constants, attributes = launch.kernel._pack_args(
        BACKEND, dict(launch.options), bound, specialisation, options
    )
    context = ir.context()
    ir.load_dialects(context)
    BACKEND.load_dialects(context)
    functions = BACKEND.get_codegen_implementation(options)
    source = ASTSource(launch.kernel, signature, constants, attributes)
    module = source.make_ir(TARGET, options, functions, BACKEND.get_module_map(), context)
    text = BACKEND.make_ttir(module, {}, options, TARGET.arch).str_nodebug()
    return signature, *parse_kernel(text)


def _run_time_values(kind, value):
    if isinstance(kind, tuple):
        for member in zip(kind, value, strict=True):
            yield from _run_time_values(*member)
    elif kind.startswith("*"):
        yield np.array(value.data_ptr(), np.int64)
    elif kind != "constexpr":
        yield np.array(value, SCALARS[kind])


def run_compiled_ir(launch):
    """Takes the place of `run_interpreted`."""
    bound, specialisation, options = _binder(launch.kernel)(*launch.args, **launch.options)
    key = launch.kernel, str(specialisation)
    if key not in _variants:
        _variants[key] = _compile(launch, bound, specialisation, options)
    signature, parameters, body = _variants[key]
    values = [x for name, kind in signature.items() for x in _run_time_values(kind, bound[name])]
    grid = (*launch.grid, 1, 1)[:3]
    with np.errstate(all="ignore"):
        for index in itertools.product(*map(range, grid)):
            Program(index, grid, dict(zip(parameters, values, strict=True))).run(body)
