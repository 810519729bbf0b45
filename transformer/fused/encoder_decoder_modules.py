"""The encoder-decoder's attention as a module of its own."""

from typing import Any

from torch import Tensor, nn

from fusedformer.kernels.runtime.backend import uses_kernels
from fusedformer.kernels.runtime.fallback import kernels_serve
from fusedformer.kernels.runtime.torch_compat import has_hooks
from fusedformer.transformer.fused import encoder_decoder as wiring
from fusedformer.transformer.models.encoder_decoder import MultiHeadedAttention


class KeepsAttnOnRequest(nn.Module):
    """Fused attention never forms the probabilities that the naive module leaves in `attn`.

    Set `keep_attn = True` on the module to run the original code.
    """

    _keep_attn = False

    @property
    def keep_attn(self) -> bool:
        return self._keep_attn

    @keep_attn.setter
    def keep_attn(self, keep: bool) -> None:
        self._keep_attn = keep

    @property
    def attn(self) -> Tensor | None:
        probabilities: Tensor | None = self.__dict__.get("attn")
        if probabilities is None:
            raise AttributeError  # Python passes this on to `__getattr__`, and drops its message.
        return probabilities

    @attn.setter
    def attn(self, probabilities: Tensor | None) -> None:
        self.__dict__["attn"] = probabilities

    def __getattr__(self, name: str) -> Any:
        if name == "attn":
            raise AttributeError(
                "Fused attention does not keep its probabilities in `attn`. To get them, set "
                "`keep_attn = True` on this module and run the model again."
            )
        return super().__getattr__(name)


class FusedMultiHeadedAttention(KeepsAttnOnRequest, MultiHeadedAttention):
    """`MultiHeadedAttention(h, d_model, dropout=0.1)` on the fused kernel, with the same keys."""

    def forward(
        self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None = None
    ) -> Tensor:
        """As `MultiHeadedAttention.forward`."""
        if self.is_fusable() and (
            not uses_kernels(query) or kernels_serve(query, head_dim=self.d_k)
        ):
            return wiring.attend(self, query, key, value, mask)
        return super().forward(query, key, value, mask)

    def is_fusable(self) -> bool:
        """Whether nothing asks for the probabilities."""
        return (
            not self.keep_attn and type(self.dropout) is nn.Dropout and not has_hooks(self.dropout)
        )
