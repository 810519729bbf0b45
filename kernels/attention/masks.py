"""`prepare_mask`: do the work on a mask once, for all the layers that use it."""

from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from fusedformer.kernels.attention import checks
from fusedformer.kernels.attention.checks import BlindRows
from fusedformer.kernels.attention.flex_mask import dense_block_mask, is_block_mask, pack_block_mask
from fusedformer.kernels.attention.launch_block_mask import pack_mask, unpack_mask
from fusedformer.kernels.attention.layout import compact
from fusedformer.kernels.runtime.backend import uses_kernels
from fusedformer.kernels.runtime.plans.cache import planned

if TYPE_CHECKING:
    from torch.nn.attention.flex_attention import BlockMask


class PreparedMask(NamedTuple):
    """What `prepare_mask` returns. Only `shape`, `device` and `dense()` are public."""

    # `[*shape, 0]`. Launch plans and compiled graphs let a tensor's sizes vary, but not a tuple's.
    extent: Tensor
    blind_rows: BlindRows
    # The bool mask itself where no kernels run, else the bits of `device/block_mask.py`.
    data: Tensor
    block_mask: Tensor | None = None
    slots: Tensor | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.extent.shape[:4])

    @property
    def device(self) -> torch.device:
        return self.data.device

    def dense(self) -> Tensor:
        """The four-dimensional bool mask."""
        if self.block_mask is None:
            return self.data
        return unpack_mask(self.data, self.slots, *self.shape[2:]).expand(self.shape)


def prepare_mask(mask: "Tensor | BlockMask", *, blind_rows: BlindRows = "zeros") -> PreparedMask:
    """Read `mask` once. Pass the result as `mask=` to any number of attention calls.

    Later changes to `mask` do not reach the result.

    Args:
        mask: Bool, True where visible, broadcasting to `[B, H, Lq, Lk]`. Or FlexAttention's
            `BlockMask`, of which only the partly masked blocks are evaluated and stored. That waits
            for the device, so do it outside `torch.compile` and CUDA graphs.
        blind_rows: `"mean"` if the calls will ask for it.
    """
    if isinstance(mask, PreparedMask):
        checks.check_prepared_for(blind_rows, mask.blind_rows)
        return mask
    if not isinstance(mask, Tensor) and is_block_mask(mask):
        if blind_rows != "zeros":
            raise ValueError(f"blind_rows must be 'zeros' for a BlockMask, got {blind_rows!r}.")
        extent = mask.kv_indices.new_empty((*mask.shape, 0))
        if not uses_kernels(mask.kv_indices):
            return PreparedMask(extent, blind_rows, dense_block_mask(mask))
        block_mask, bits, slots = pack_block_mask(mask)
        return PreparedMask(extent, blind_rows, bits, block_mask, slots)
    return _prepare_dense(mask, blind_rows)


@planned
def _prepare_dense(mask: object, blind_rows: BlindRows) -> PreparedMask:
    checks.check_blind_rows(blind_rows)
    dense = checks.check_mask(mask)
    extent = dense.new_empty((*dense.shape, 0))
    if not uses_kernels(dense):
        return PreparedMask(extent, blind_rows, compact(dense).clone().expand(dense.shape))
    block_mask, bits = pack_mask(dense, blind_rows == "mean")
    return PreparedMask(extent, blind_rows, bits, block_mask)
