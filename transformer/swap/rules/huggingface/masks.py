"""Masks that reach the kernel as what they mean: a band, padding, or packed sequences.

Models get the mask that they expect, as a tensor that is only computed if their code looks at it.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedformer.kernels.attention.masks import PreparedMask, prepare_mask
from fusedformer.kernels.runtime.backend import uses_kernels
from fusedformer.kernels.runtime.fallback import obstacle
from fusedformer.transformer.swap.deferred import Deferred
from fusedformer.transformer.swap.rules.huggingface import compat
from fusedformer.transformer.swap.rules.huggingface.packing import (
    Sequences,
    documents_as_sequences,
    split_further,
)
from fusedformer.transformer.swap.rules.huggingface.pattern import Pattern, read_pattern


class Visible(NamedTuple):
    """Which keys each query sees, in the kernel's terms. All of these have to allow it."""

    window: tuple[int | None, int | None] | None = None
    q_offset: int | Tensor = 0
    mask: Tensor | PreparedMask | None = None
    sequences: Sequences | None = None
    finite: bool = False  # Whether `mask` only lowers the scores that it hides.


class MaskedRows(NamedTuple):
    """The `rows` that are fully masked in some sample, and `where`, as `[B, rows, 1, 1]`."""

    rows: Tensor
    where: Tensor


class LazyMask(Deferred):
    """A `[B, 1, L, S]` mask, bool or additive, that also knows what it shows.

    Attributes:
        sizes: `(B, L, S)`.
        additive: Its dtype if it holds 0 and the lowest finite number. None if it is bool.
        masked_rows: Finds the rows that see nothing, if they matter. It waits for the device, once.
    """

    visible: Visible
    sizes: tuple[int, int, int]
    additive: torch.dtype | None
    masked_rows: Callable[[], MaskedRows | None] | None = None
    _split: tuple[Sequences, Visible | None] | None = None

    @classmethod
    def showing(
        cls, visible: Visible, compute: Callable[[], Tensor], sizes: tuple[int, ...], like: Tensor
    ) -> "LazyMask":
        """Stand for `compute()`, which has these `sizes`, and the dtype and device of `like`."""
        batch, q_len, k_len = sizes
        mask = cls.of(compute, (batch, 1, q_len, k_len), like)
        mask.visible, mask.sizes = visible, (batch, q_len, k_len)
        mask.additive = like.dtype if like.is_floating_point() else None
        return mask

    def within(self, sequences: Sequences) -> Visible | None:
        """What it shows inside each of `sequences`. None if that takes a dense mask."""
        if compat.is_tracing():
            return None
        if self._split is None or not self._split[0].is_same(sequences):
            window, q_offset, mask, own, _ = self.visible
            batch, q_len, k_len = self.sizes
            is_band = mask is None and q_len == k_len and type(q_offset) is int and q_offset == 0
            split = split_further(own, sequences, batch, q_len) if is_band else None
            self._split = sequences, split and Visible(window, sequences=split)
        return self._split[1]

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # What checkpointing, generation and Accelerate do to every tensor that they pass on.
        if func is Tensor.detach:
            return args[0]
        if func is Tensor.contiguous and args[0]._value is None:
            mask, like = args[0], _empty_like(args[0])
            copy = cls.showing(mask.visible, lambda: mask.value().contiguous(), mask.sizes, like)
            copy.masked_rows = mask.masked_rows
            return copy
        if func == _GET_GRAD or (func == _SET_REQUIRES_GRAD and not args[1]):
            return None
        if func is Tensor.to and not any(isinstance(x, Deferred) for x in args[1:]):
            like = _empty_like(args[0])
            if func(like, *args[1:], **(kwargs or {})) is like:
                return args[0]
        return super().__torch_function__(func, types, args, kwargs)


_GET_GRAD = Tensor.grad.__get__  # type: ignore[union-attr]
_SET_REQUIRES_GRAD = Tensor.requires_grad.__set__  # type: ignore[attr-defined]


def _empty_like(mask: Tensor) -> Tensor:
    return torch.empty(0, dtype=mask.dtype, device=mask.device)


def _may_defer(like: Tensor) -> bool:
    """A trace takes the model's own mask, and `torch.compile` packs that once for all layers."""
    return not compat.is_tracing(like) and uses_kernels(like) and obstacle(like.float()) is None


def prepared_once(mask: Any) -> Any:
    """A bool mask that the caller made, with the work on it done for all layers."""
    if type(mask) is not Tensor or mask.dtype != torch.bool or mask.ndim != 4:
        return mask
    batch, heads, q_len, k_len = mask.shape
    if heads != 1 or not mask.numel() or mask.is_inference() or not _may_defer(_empty_like(mask)):
        return mask
    sizes = batch, q_len, k_len
    lazy = LazyMask.showing(Visible(mask=prepare_mask(mask)), lambda: mask, sizes, mask)
    lazy.masked_rows = functools.cache(lambda: _masked_rows(mask, Visible(), sizes, mask.device))
    lazy.value()  # From here on, writes to `mask` are noticed.
    return lazy


def make_mask(stock: Callable[..., Any], /, **given: Any) -> Any:
    """What `stock(**given)` returns, as a `LazyMask`. `stock` is `sdpa_mask` or `eager_mask`."""
    if torch.compiler.is_compiling():
        return stock(**given)
    sdpa_mask = compat.masking_utils().sdpa_mask
    additive = stock is not sdpa_mask
    dtype = given.get("dtype", torch.float32) if additive else torch.bool
    like = torch.empty(0, dtype=dtype, device=given.get("device", "cpu"))
    sizes = given["batch_size"], given["q_length"], given["kv_length"]
    if not (all(sizes) and _may_defer(like)):
        return stock(**given)
    as_bool = {**given, "allow_is_causal_skip": False} if additive else given
    band = _band(read_pattern(given.get("mask_function")), sizes, given)
    # With a function that shows everything, this decides whether a mask is needed at all, and
    # cuts the padding to size.
    rest = {} if band is None else {"mask_function": _everything, "use_vmap": False}
    shown = sdpa_mask(**as_bool | rest)
    if shown is None:
        return None
    # A static cache counts on in place.
    given = {name: x.clone() if isinstance(x, Tensor) else x for name, x in given.items()}
    if band is None:
        band = Visible()
    else:
        shown = shown[:, :, :1]
        # A decoding step does not wait for the device to save so little.
        if given.get("attention_mask") is None or (sizes[1] > 1 and shown.all()):
            shown = None
    visible = band if shown is None else band._replace(mask=prepare_mask(shown))
    mask = LazyMask.showing(visible, lambda: stock(**given), sizes, like)
    mask.masked_rows = functools.cache(lambda: _masked_rows(shown, band, sizes, like.device))
    return mask


def _everything(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
    return head >= 0


def _band(pattern: Pattern | None, sizes: tuple[int, ...], given: dict[str, Any]) -> Visible | None:
    """`pattern` for the kernel, without the sides that hide nothing."""
    if pattern is None:
        return None
    left, right, documents, positions = pattern
    batch, q_len, k_len = sizes
    offset = given.get("q_offset", 0) - given.get("kv_offset", 0)
    if isinstance(offset, Tensor):
        offset = offset.expand(batch)
    else:
        left = None if left is None or left >= offset + q_len - 1 else left
        right = None if right is None or offset + right >= k_len - 1 else right
    window = None if left is None and right is None else (left, right)
    if documents is None:
        return Visible(window, offset if window else 0) if positions is None else None
    offsets = given.get("q_offset", 0), given.get("kv_offset", 0)
    if given.get("attention_mask") is not None or any(type(x) is not int or x for x in offsets):
        return None
    if not documents.shape == (batch, q_len) == (batch, k_len):
        return None
    sequences = documents_as_sequences(documents, positions)
    return sequences and Visible(window, sequences=sequences)


def _masked_rows(
    shown: Tensor | None, band: Visible, sizes: tuple[int, ...], device: torch.device
) -> MaskedRows | None:
    batch, q_len, k_len = sizes
    offset = band.q_offset
    # Every band holds the diagonal.
    on_diagonal = band.window is None or (type(offset) is int and 0 <= offset <= k_len - q_len)
    if shown is None and on_diagonal:
        return None
    if shown is None:
        shown = torch.ones((batch, 1, 1, k_len), dtype=torch.bool, device=device)
    if band.window is None:
        hidden = ~shown[:, 0].any(-1).expand(batch, q_len)
    else:
        left, right = band.window
        offset = offset[:, None] if isinstance(offset, Tensor) else offset
        position = (torch.arange(q_len, device=device) + offset).expand(batch, -1)
        start = position * 0 if left is None else position - left
        stop = position * 0 + k_len if right is None else position + right + 1
        counts = F.pad(shown[:, 0, 0].cumsum(-1), (1, 0))
        first, last = (counts.gather(1, end.clamp(0, k_len)) for end in (start, stop))
        hidden = first == last
    rows = hidden.any(0).nonzero().flatten()
    return MaskedRows(rows, hidden[:, rows, None, None]) if len(rows) else None
