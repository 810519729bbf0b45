"""`triton` and `tl`, importable on platforms that have no Triton.

Kernel modules take both from here, so that the PyTorch paths work on macOS and Windows. There the
kernels are defined but can never be launched: `backend.unsupported` stands in the way.
"""

from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

__all__ = ["HAS_TRITON", "tl", "triton"]

HAS_TRITON = find_spec("triton") is not None

if TYPE_CHECKING or HAS_TRITON:
    import triton
    import triton.language as tl
else:

    class _Absent(type):
        """Serves as any decorator, annotation or constant that a kernel module names."""

        def __getattr__(cls, name: str) -> Any:
            if name.startswith("_"):
                raise AttributeError(name)
            return cls

        def __call__(cls, *args: Any, **options: Any) -> Any:
            return args[0] if args else cls

    triton = tl = _Absent("triton", (), {})
