"""Triton IR's arithmetic and memory operations. Pointers are int64; bfloat16 is held as fp32."""

import re

import numpy as np
from triton._C.libtriton import interpreter as memory

from fusedformer.kernels.offline.arithmetic import (
    RepairedBuilder,
    bfloat16_bits,
    from_bfloat16_bits,
    to_tf32,
)

# How each type lies in memory.
STORED = {"i1": "?", "i8": "i1", "i16": "i2", "i32": "i4", "i64": "i8"}
STORED |= {"bf16": "u2", "f16": "f2", "f32": "f4", "f64": "f8"}
COMPARISONS = {"eq": np.equal, "ne": np.not_equal, "lt": np.less, "gt": np.greater}
COMPARISONS |= {"le": np.less_equal, "ge": np.greater_equal}


def encode(x, element):
    return bfloat16_bits(x) if element == "bf16" else np.array(x).astype(STORED[element])


def decode(x, element):
    x = np.asarray(x).view(STORED[element])
    return from_bfloat16_bits(x) if element == "bf16" else x


def convert(x, element):
    return decode(encode(x, element), element)


def unsigned(x):
    return x if x.dtype == bool else np.asarray(x).view(f"u{x.itemsize}")


def signed(x):
    return -x.astype(np.int8) if x.dtype == bool else x


ELEMENTWISE = {
    **dict.fromkeys(("addi", "addf"), np.add),
    **dict.fromkeys(("subi", "subf"), np.subtract),
    **dict.fromkeys(("muli", "mulf"), np.multiply),
    **dict.fromkeys(("divf", "precise_divf"), np.divide),
    **dict.fromkeys(("minsi", "minimumf"), np.minimum),
    **dict.fromkeys(("maxsi", "maximumf"), np.maximum),
    **dict.fromkeys(("absi", "absf"), np.abs),
    **dict.fromkeys(("sqrt", "precise_sqrt"), np.sqrt),
    **dict.fromkeys(("extf", "truncf", "trunci", "fptosi"), np.asarray),
    **dict.fromkeys(("extsi", "sitofp"), signed),
    **dict.fromkeys(("extui", "uitofp"), unsigned),
    **{name: getattr(np, name) for name in ("exp", "exp2", "log", "log2")},
    **{f"{name}i": getattr(np, f"bitwise_{name}") for name in ("and", "or", "xor")},
    "minnumf": np.fmin,
    "maxnumf": np.fmax,
    "negf": np.negative,
    "remsi": np.fmod,
    "divsi": lambda a, b: (a - np.fmod(a, b)) // b,
    "shli": np.left_shift,
    "shrsi": np.right_shift,
    "shrui": lambda a, b: unsigned(a) >> unsigned(b),
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "fma": lambda a, b, c: a.astype(np.float64) * b + c,
}


def _numbers(pattern, op):
    return [int(number) for number in re.findall(r"\d+", re.search(pattern, op.text)[1])]


def _pointee(op):
    return re.search(r"ptr<(\w+)", op.text)[1]


def _constant(op):
    literal = re.match(r" *(?:dense<)?([^> ]+)", op.text)[1]
    if literal in ("true", "false"):
        value = np.array(literal == "true")
    elif literal.startswith("0x"):
        value = decode(np.array(int(literal, 16), f"u{STORED[op.element][1]}"), op.element)
    else:
        value = convert(float(literal) if "f" in op.element else int(literal), op.element)
    return np.broadcast_to(value, op.shape)


def _compare(op, a, b):
    predicate = op.text.split(",")[0].strip()
    compare = COMPARISONS[predicate[-2:]]
    if op.name == "cmpi":
        return compare(unsigned(a), unsigned(b)) if predicate[0] == "u" else compare(a, b)
    return np.where(np.isnan(a) | np.isnan(b), predicate[0] == "u", compare(a, b))


def _bitcast(op, x):
    if "ptr" in op.element:
        return x
    source = re.search(r": (?:tensor<(?:\d+x)*)?(\w+)", op.text)[1]
    return decode(encode(x, source), op.element)


def _lanes(pointers, mask):
    return np.array(pointers, np.uint64).ravel(), np.broadcast_to(mask, pointers.shape).flatten()


def _load(op, pointers, mask=True, other=None):
    element = _pointee(op)
    if other is None:  # Undefined on a GPU.
        other = np.full(pointers.shape, np.nan if "f" in element else 113)
    other = encode(other, element).ravel()
    return decode(memory.load(*_lanes(pointers, mask), other, other.dtype), element).reshape(
        pointers.shape
    )


def _store(op, pointers, values, mask=True):
    addresses, active = _lanes(pointers, mask)
    memory.store(addresses, encode(values, _pointee(op)).ravel(), active)


def _dot(op, a, b, total):
    if "tf32" in op.text and a.dtype == np.float32:
        a, b = to_tf32(a), to_tf32(b)
    RepairedBuilder.multiplies += a.size * b.shape[-1]
    return convert(a.astype(np.float64) @ b.astype(np.float64) + total, op.element)


OTHERS = {
    **dict.fromkeys(("cmpi", "cmpf"), _compare),
    **dict.fromkeys(("splat", "broadcast"), lambda op, x: np.broadcast_to(x, op.shape)),
    **dict.fromkeys(("expand_dims", "reshape", "unsplat"), lambda op, x: np.reshape(x, op.shape)),
    "constant": _constant,
    "poison": lambda op: np.broadcast_to(convert(113, op.element), op.shape),
    "select": lambda op, *operands: np.where(*operands),
    "bitcast": _bitcast,
    "make_range": lambda op: (
        np.arange(*op.shape, dtype=np.int32) + _numbers(r"start = (\d+)", op)[0]
    ),
    "trans": lambda op, x: np.transpose(x, _numbers(r"i32: ([\d, ]+)", op)),
    "join": lambda op, *halves: np.stack(halves, -1),
    "addptr": lambda op, base, step: (
        base + step.astype(np.int64) * np.dtype(STORED[_pointee(op)]).itemsize
    ),
    "load": _load,
    "store": _store,
    "dot": _dot,
    "barrier": lambda op: None,
}


def evaluate(op, operands):
    """The results of an operation without regions."""
    if op.name == "split":
        return [operands[0][..., 0], operands[0][..., 1]]
    if op.name in ELEMENTWISE:
        return [convert(ELEMENTWISE[op.name](*operands), op.element)]
    return [OTHERS[op.name](op, *operands)]
