"""Gluon under one set of names, from Triton 3.6 on."""

from typing import TYPE_CHECKING, Any

from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from fusedformer.kernels.runtime.triton_compat import gluon_tma_add

if TYPE_CHECKING:
    from triton import constexpr_function, jit
else:
    from triton.experimental.gluon import constexpr_function, jit

__all__ = [
    "TensorDescriptor",
    "constexpr_function",
    "fence",
    "gl",
    "jit",
    "mbarrier",
    "sync_threads",
    "tma_add",
    "tma_load",
    "tma_store",
    "tma_wait",
    "wgmma",
    "wgmma_wait",
]


def _newest(owner: Any, name: str, older: str) -> Any:
    return getattr(owner, name if hasattr(owner, name) else older)


mbarrier = hopper.mbarrier
fence = hopper.fence_async_shared  # Shows a thread's writes to shared memory to TMA and wgmma.
sync_threads = _newest(gl, "barrier", "thread_barrier")  # Of one partition.
wgmma = hopper.warpgroup_mma
wgmma_wait = hopper.warpgroup_mma_wait
tma_load = _newest(hopper.tma, "async_load", "async_copy_global_to_shared")
tma_store = _newest(hopper.tma, "async_store", "async_copy_shared_to_global")
tma_add = gluon_tma_add()
tma_wait = hopper.tma.store_wait
