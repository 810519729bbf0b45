"""Run the Gluon kernels' own code on CPU tensors.

Gluon's names are rebound to the model in `machine.py`. All arithmetic, and the helpers shared with
the portable kernels, run in Triton's checked interpreter.
"""

import contextlib
import inspect
import itertools
import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from triton.runtime.interpreter import TensorHandle, _get_np_dtype

from fusedformer.kernels.attention.hopper import (
    backward,
    backward_loads,
    forward,
    forward_loads,
    language,
    mask,
    pipeline,
    scheduler,
    selection,
    smem,
)
from fusedformer.kernels.offline import interpreter
from fusedformer.kernels.offline.memory import CheckedBuilder
from fusedformer.kernels.runtime import backend
from fusedformer.kernels.runtime.language import tl
from tests.kernels.attention.hopper.machine import Barrier, Block, Machine, Product, ProtocolError

MODULES = (pipeline, smem, scheduler, mask, forward_loads, forward, backward_loads, backward)
_GLUON_FUNCTION = type(forward.attention_hopper_forward)
_DTYPES = {
    torch.float16: tl.float16,
    torch.bfloat16: tl.bfloat16,
    torch.float32: tl.float32,
    torch.int32: tl.int32,
}


def _int(value):
    return value.__index__()


def _ints(values):
    return [_int(value) for value in values]


def _tensor(array, dtype):
    return tl.tensor(TensorHandle(np.array(array), dtype), tl.block_type(dtype, list(array.shape)))


class Descriptor:
    """A TMA descriptor. It sees memory through its own shape and strides, not its tensor's."""

    def __init__(self, host):
        base, size = host.base.detach(), host.base.element_size()
        assert all(step > 0 and step * size % 16 == 0 for step in host.strides[:-1])
        assert max(host.block_shape) <= 256
        view = base.as_strided(host.shape, host.strides)
        self.array = (view.view(torch.uint16) if base.dtype == torch.bfloat16 else view).numpy()
        self.dtype, self.layout = _DTYPES[base.dtype], host.layout
        self.block_type = SimpleNamespace(
            shape=host.block_shape, nbytes=math.prod(host.block_shape) * size
        )

    def overlap(self, place, view):
        """The part of the block at `place` that is inside the tensor, there and in `view`."""
        place = _ints(place)
        assert min(place) >= 0
        assert (view.shape, view.dtype) == (tuple(self.block_type.shape), self.dtype)
        inside = self.array[tuple(slice(a, a + n) for a, n in zip(place, view.shape, strict=True))]
        return inside, view.array[tuple(map(slice, inside.shape))]


class View:
    """Shared memory: a whole allocation, or a view of one of its blocks."""

    def __init__(self, machine, array, dtype, block):
        self.machine, self.array, self.dtype, self.block = machine, array, dtype, block
        self.shape = array.shape

    def _with(self, array):
        return View(self.machine, array, self.dtype, self.block)

    def index(self, index):
        index = _int(index)
        assert index >= 0
        return View(self.machine, self.array[index], self.dtype, self.block[index])

    def reshape(self, shape):
        return self._with(self.array.reshape(_ints(shape)))

    def permute(self, order):
        return self._with(self.array.transpose(order))

    def slice(self, start, length, dim):
        return self._with(np.split(self.array, _ints([start, start + length]), dim)[1])

    def load(self, layout):
        self.machine.load(self.block)
        return _tensor(self.array, self.dtype)

    def store(self, value):
        assert (value.handle.data.shape, value.dtype) == (self.shape, self.dtype)
        self.machine.store(self.block)
        self.array[...] = value.handle.data


class Language:
    """`gl`: Triton's own functions where Gluon only adds a layout."""

    def __init__(self, machine):
        self.machine = machine

    def __getattr__(self, name):
        return getattr(tl if hasattr(tl, name) else language.gl, name)

    def to_tensor(self, value):
        return tl.core.to_tensor(value)

    def arange(self, start, end, layout):
        return tl.arange(_int(start), _int(end))

    def full(self, shape, value, dtype, layout):
        return tl.full(_ints(shape), value, dtype)

    def convert_layout(self, value, layout, assert_trivial=False):
        return value

    def inline_asm_elementwise(self, asm, constraints, args, dtype, **_):
        assert all(line.split()[0] == "mov.b32" for line in asm.split(";")[:-1])
        return args[0]

    def static_range(self, count):
        return range(count)

    def num_warps(self):
        return self.machine.task.warps

    def allocate_shared_memory(self, dtype, shape, layout):
        array = np.zeros(_ints(shape), _get_np_dtype(dtype))
        return View(self.machine, array, dtype, [Block() for _ in array])

    def warp_specialize(self, partitions, warps, registers):
        machine, parent = self.machine, self.machine.task
        assert len(partitions) - 1 == len(warps) == len(registers)
        tasks = [
            machine.spawn(parent.program, count, *partition)
            for partition, count in zip(partitions, [parent.warps, *warps], strict=True)
        ]
        machine.pause(lambda: all(task.finished for task in tasks))


def _instructions(machine):
    """The stand-ins for the names in `hopper/language.py`."""

    def init(view, count):
        view.block.barrier = Barrier(_int(count))

    def tma_load(descriptor, place, barrier, view):
        inside, target = descriptor.overlap(place, view)

        def copy():
            view.array[...] = 0
            target[...] = inside

        machine.fetch(view.block, barrier.block.barrier, view.array.nbytes, copy)

    def tma_store(descriptor, place, view):
        machine.send(view.block)
        np.copyto(*descriptor.overlap(place, view))

    def tma_add(descriptor, place, view):
        machine.send(view.block)
        inside, source = descriptor.overlap(place, view)
        inside += source

    def wgmma(a, b, total, *, is_async, use_acc=True):
        assert is_async
        total = total.value if isinstance(total, Product) else total

        def compute():
            left, right = (_tensor(x.array, x.dtype) if isinstance(x, View) else x for x in (a, b))
            return tl.dot(left, right, total if bool(use_acc) else None)

        return machine.multiply([x.block for x in (a, b) if isinstance(x, View)], compute)

    def wgmma_wait(most, deps):
        machine.await_products(most)
        if not all(x.retired for x in deps if isinstance(x, Product)):
            raise ProtocolError("a product is used while it is in flight")
        values = [x.value if isinstance(x, Product) else x for x in deps]
        return values if len(values) > 1 else values[0]

    mbarrier = SimpleNamespace(
        MBarrierLayout=lambda: None,
        init=init,
        wait=lambda view, parity: machine.wait(view.block.barrier, _int(parity)),
        arrive=lambda view: machine.arrive(view.block.barrier),
        expect=lambda view, size: machine.arrive(view.block.barrier, _int(size)),
    )
    return {
        "gl": Language(machine),
        "mbarrier": mbarrier,
        "fence": machine.fence,
        "sync_threads": machine.sync_threads,
        "tma_load": tma_load,
        "tma_store": tma_store,
        "tma_add": tma_add,
        "tma_wait": machine.await_sends,
        "wgmma": wgmma,
        "wgmma_wait": wgmma_wait,
    }


def _simulate(launch, seed):
    kernel = launch.kernel
    named = {name: value for name, value in launch.options.items() if name in kernel.arg_names}
    values = inspect.signature(kernel.fn).bind(*launch.args, **named).args
    with (
        interpreter.patched_triton(CheckedBuilder) as builder,
        pytest.MonkeyPatch.context() as patch,
    ):
        builder.begin(launch.name, values)
        builder.set_grid_dim(*launch.grid, 1, 1)
        machine = Machine(seed, lambda program: builder.set_grid_idx(program, 0, 0))
        patch.setattr(_GLUON_FUNCTION, "__call__", lambda self, *args, **kw: self.fn(*args, **kw))
        for module, (name, value) in itertools.product(MODULES, _instructions(machine).items()):
            if hasattr(module, name):
                patch.setattr(module, name, value)

        def as_argument(parameter, value):
            if isinstance(value, language.TensorDescriptor):
                return Descriptor(value)
            return value if parameter.is_constexpr else interpreter.as_argument(value)

        arguments = list(map(as_argument, kernel.params, values))
        for program in range(*launch.grid):
            machine.spawn(program, launch.options["num_warps"], kernel, arguments)
        machine.run()


@contextlib.contextmanager
def modelled_card(seed=0):
    """Let CPU tensors take the Hopper kernels. Each launch gets another random schedule."""
    seeds = itertools.count(1000 * seed)
    plain = interpreter.run_interpreted

    def run(launch):
        if isinstance(launch.kernel, _GLUON_FUNCTION):
            _simulate(launch, next(seeds))
        else:
            plain(launch)

    with backend.interpret(), interpreter.checked(), pytest.MonkeyPatch.context() as patch:
        patch.setattr(interpreter, "run_interpreted", run)
        patch.setattr(selection, "DEVICES", ("cpu",))
        yield
