"""Values for ATen: each CUDA op runs its own host code, then its CPU twin on the same memory.

The host code makes the checks, allocations and launches that a GPU would see.
"""

import collections
import contextlib
import functools
import re
import sys
import threading
import warnings

import torch
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from tests.support.simulator import driver
from tests.support.simulator.settings import Settings
from tests.support.simulator.twins import TWINS

# These launch no kernel, or only copies, which the driver performs.
_LEFT_ALONE = re.compile(
    r"empty\w*|resize_\w*|set_|is_set_to|as_strided_?|_reshape_alias|_efficientzerotensor"
    r"|record_stream|_local_scalar_dense|_pin_memory|is_pinned|_fused_sdp_choice|(_to)?_sparse\w*"
)
# Their host code reads what their own kernels wrote, or needs cuSOLVER, so it cannot run.
_SYNCHRONISING = re.compile(
    r"nonzero|masked_select|_?unique\w*|bincount|repeat_interleave|equal|_linalg_\w*"
    r"|_nested\w*|_native_multi_head_attention|_transformer_encoder_layer_fwd"
)
# Their host code cannot run either, but a meta kernel gives their result's shape.
_SHAPED_ON_META = {"pow.Scalar", "embedding_dense_backward"}
_OFFSET_PER_DRAW = 4  # How far a small random op advances the CUDA generator.

_library = torch.library.Library("aten", "IMPL")
_largest = Settings.current().largest
_draws_in_capture = collections.Counter()


class _ThreadState(threading.local):
    in_op = False  # The twin also covers whatever ops the host code calls.


_thread = _ThreadState()


def give_values_to_cuda_ops():
    registered = ["aten::copy_", *torch._C._dispatch_get_registrations_for_dispatch_key("CUDA")]
    names = [name.removeprefix("aten::") for name in registered if name.startswith("aten::")]
    with warnings.catch_warnings(action="ignore"):  # That a kernel is overridden.
        for name in names:
            packet, _, overload = name.partition(".")
            op = getattr(getattr(torch.ops.aten, packet, None), overload or "default", None)
            if op is not None and not op.is_view and not _LEFT_ALONE.fullmatch(packet):
                _library.impl(name, _SimulatedOp(name, op), "CUDA", with_keyset=True)
        _library.impl("remainder.Scalar", _remainder_of_number, "CUDA")


def _remainder_of_number(x, divisor):
    return torch.remainder(x, torch.tensor(divisor, device="cpu"))


class _SimulatedOp:
    def __init__(self, name, op):
        self.name, self.op = name, op
        self.packet = name.partition(".")[0]
        self.host_code = torch.library.get_kernel(op, "CUDA")
        self.twin = TWINS.get(name, op)

    def __call__(self, keys, *args, **kwargs):
        if _thread.in_op:
            return self._run_host_code(keys, args, kwargs)
        if self._synchronises(args):
            return self._run_on_cpu_alone(args, kwargs)
        with _inside_op():
            with driver.muted():
                result = self._allocate_result(keys, args, kwargs)
            if _is_too_large((args, kwargs, result)):
                _say_once(f"too large to compute: {self.name}")
            else:
                self._enqueue_twin(args, kwargs, result)
        return result

    @functools.cached_property
    def _tensor_places(self):
        return [i for i, arg in enumerate(self.op._schema.arguments) if str(arg.type) == "Tensor"]

    def _wrapped_numbers(self, args):
        """Where the dispatcher has unwrapped a number for Python, as in `x + 1`."""
        places = [place for place in self._tensor_places if place < len(args)]
        return [place for place in places if isinstance(args[place], int | float)]

    def _run_host_code(self, keys, args, kwargs):
        args = list(args)
        for place in self._wrapped_numbers(args):
            # Python cannot wrap it again. Only its dtype matters, since no kernel runs.
            with _plain_dispatch():
                tensor = next(x for x in args if isinstance(x, torch.Tensor))
                dtype = torch.result_type(tensor, args[place])
                args[place] = torch.ones((), dtype=dtype, device="cpu")
        return self.host_code.call_boxed(keys, *args, **kwargs)

    def _allocate_result(self, keys, args, kwargs):
        if self.name not in _SHAPED_ON_META:
            return self._run_host_code(keys, args, kwargs)
        with _plain_dispatch():
            shaped = self.op(*tree_map_only(torch.Tensor, lambda x: x.to("meta"), args), **kwargs)
            return torch.empty_like(shaped, device="cuda")

    def _synchronises(self, args):
        if self.packet in ("index", "_index_put_impl_"):
            return any(index is not None and index.dtype == torch.bool for index in args[1])
        return _SYNCHRONISING.fullmatch(self.packet)

    def _run_on_cpu_alone(self, args, kwargs):
        torch.cuda.current_stream().synchronize()  # So that it fails in a capture, as on a GPU.
        with _plain_dispatch():
            result = self.twin(*tree_map(_on_cpu, args), **tree_map(_on_cpu, kwargs))
            if self.packet.endswith("_"):
                return args[0]
            return tree_map_only(torch.Tensor, torch.Tensor.cuda, result)

    def _enqueue_twin(self, args, kwargs, result):
        stream = torch._C._cuda_getCurrentRawStream(0)
        # With a number for a tensor, the packet finds the overload that takes it.
        twin = self.op.overloadpacket if self._wrapped_numbers(args) else self.twin
        random_state = contextlib.nullcontext
        if torch.Tag.nondeterministic_seeded in self.op.tags:
            random_state = _random_state_of_draw(stream, tree_leaves((args, kwargs)))
        with _plain_dispatch():
            args, kwargs, outputs = tree_map(_on_cpu, (args, kwargs, result))

        def work():
            with _plain_dispatch(), random_state(), warnings.catch_warnings(action="ignore"):
                _copy_into(outputs, twin(*args, **kwargs))

        driver.enqueue(stream, work)


def _copy_into(outputs, values):
    for output, value in zip(tree_leaves(outputs), tree_leaves(values), strict=False):
        is_wanted = isinstance(output, torch.Tensor) and output.numel() and value is not None
        if is_wanted and output.data_ptr() != value.data_ptr():
            output.copy_(value.reshape(output.shape))


def _random_state_of_draw(stream, arguments):
    """Returns a context that seeds the CPU's generator with the CUDA one's state after this op."""
    given = (x for x in arguments if isinstance(x, torch.Generator))
    generator = next(given, torch.cuda.default_generators[0])
    if capture := driver.capture_id(stream):
        _draws_in_capture[capture] += 1
    draws_so_far = _draws_in_capture[capture]

    @contextlib.contextmanager
    def seeded():
        # A replay advances the offset for all of its draws before any of them runs.
        later_draws = _draws_in_capture[capture] - draws_so_far
        offset = generator.get_offset() - _OFFSET_PER_DRAW * later_draws
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(hash((generator.initial_seed(), offset)) % 2**32)
            yield

    return seeded


def _on_cpu(x):
    """For a CUDA tensor, the same memory as a CPU tensor. Like a graph, it does not own it."""
    if isinstance(x, torch.Tensor) and x.is_cuda:
        storage, cpu = x.untyped_storage(), torch.device("cpu")
        alias = torch._C._construct_storage_from_data_pointer(
            storage.data_ptr(), cpu, storage.nbytes()
        )
        empty = torch.empty(0, dtype=x.dtype, device=cpu)
        twin = empty.set_(alias, x.storage_offset(), x.shape, x.stride())
        return twin.conj() if x.is_conj() else twin
    if isinstance(x, torch.device) and x.type == "cuda":
        return torch.device("cpu")
    return None if isinstance(x, torch.Generator) else x


def _is_too_large(tree):
    if not _largest:
        return False
    return any(isinstance(x, torch.Tensor) and x.numel() > _largest for x in tree_leaves(tree))


@functools.cache
def _say_once(text):
    print(f"[simulator] {text}", file=sys.stderr)


@contextlib.contextmanager
def _inside_op():
    _thread.in_op = True
    try:
        yield
    finally:
        _thread.in_op = False


@contextlib.contextmanager
def _plain_dispatch():
    """Hide the simulator's own ops from autograd, autocast, functorch and the program's modes."""
    with (
        torch._C._DisableTorchDispatch(),
        torch._C.DisableTorchFunction(),
        torch._C._DisableAutocast(),
        torch._C._AutoDispatchBelowADInplaceOrView(),
        torch._C._DisableFuncTorch(),
    ):
        yield
