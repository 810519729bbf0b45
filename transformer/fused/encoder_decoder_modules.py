"""What `swap` turns the encoder-decoder's modules into, be they ours or pasted copies."""

from collections.abc import Sequence
from typing import Any, cast

from torch import Tensor, nn

from fusedformer.transformer.fused import encoder_decoder as wiring
from fusedformer.transformer.fused.form import (
    Confirmed,
    FusedForm,
    fuses_into_parent,
    plain_dropout,
    unchanged,
)
from fusedformer.transformer.fused.linears import Linears
from fusedformer.transformer.fused.stream import Stream, dropout_rate, normalize, settle
from fusedformer.transformer.models.encoder_decoder import (
    DecoderLayer,
    Encoder,
    MultiHeadedAttention,
    PositionwiseFeedForward,
    SublayerConnection,
)

_LINEARS = Linears()


class SwappedAttention(FusedForm):
    """One projection and one attention kernel. It never forms the probabilities.

    Set `keep_attn = True` on the module to run the original code, which leaves them in `attn`.
    """

    argument_names = ("query", "key", "value", "mask")
    warns = True
    _keep_attn = False

    @property
    def keep_attn(self) -> bool:
        return self._keep_attn

    @keep_attn.setter
    def keep_attn(self, keep: bool) -> None:
        self._keep_attn = keep
        self.attn = None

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

    def as_written(self, *args: Any, **kwargs: Any) -> Any:
        out = super().as_written(*args, **kwargs)
        if not self._keep_attn:
            self.attn = None  # The next fused call would leave them stale.
        return out

    def is_intact(self) -> bool:
        module = cast(MultiHeadedAttention, self)
        return not self._keep_attn and super().is_intact() and plain_dropout(module.dropout)

    def takes(self, *arguments: Any) -> bool:
        return _same_batch(arguments[:3])

    def fused(self, *arguments: Any) -> Tensor:
        query, key, value, mask = arguments
        layers = wiring.projections(self)
        if key is not value:
            q, k, v = layers[0](query), layers[1](key), layers[2](value)
        elif query is key:
            q, k, v = _LINEARS.split(query, layers[:3])
        else:
            q, (k, v) = layers[0](query), _LINEARS.split(key, layers[1:3])
        heads = wiring.Padded(mask).attend(cast(MultiHeadedAttention, self), q, k, v)
        return cast(Tensor, layers[3](heads))


class FusedMultiHeadedAttention(SwappedAttention, MultiHeadedAttention):
    """`MultiHeadedAttention(h, d_model, dropout=0.1)` on the fused kernel, with the same keys."""

    def forward(
        self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None = None
    ) -> Tensor:
        """As `MultiHeadedAttention.forward`."""
        return cast(Tensor, super().forward(query, key, value, mask))


class SwappedFeedForward(FusedForm):
    """Bias, ReLU and dropout in one kernel."""

    def is_intact(self) -> bool:
        return super().is_intact() and plain_dropout(cast(PositionwiseFeedForward, self).dropout)

    def takes(self, *arguments: Any) -> bool:
        return True

    def fused(self, *arguments: Any) -> Tensor:
        network = cast(PositionwiseFeedForward, self)
        hidden = _LINEARS.rectified(arguments[0], network.w_1, dropout_rate(network.dropout))
        return cast(Tensor, network.w_2(hidden))


class SwappedLayer(FusedForm):
    """An encoder or decoder layer with bias, dropout, residual and norm in one kernel."""

    connections: tuple[Confirmed, ...]

    def is_intact(self) -> bool:
        layer = cast(DecoderLayer, self)
        sublayers = cast(list[SublayerConnection], list(layer.sublayer))
        return (
            super().is_intact()
            and len(sublayers) == len(self.connections)
            and all(
                unchanged(each, confirmed) and plain_dropout(each.dropout)
                for each, confirmed in zip(sublayers, self.connections, strict=True)
            )
            and fuses_into_parent(layer.self_attn, SwappedAttention)
            and (len(sublayers) == 2 or fuses_into_parent(layer.src_attn, SwappedAttention))
            and fuses_into_parent(layer.feed_forward, SwappedFeedForward)
        )

    def takes(self, *arguments: Any) -> bool:
        return _same_batch(arguments[: len(arguments) // 2])

    def fused(self, *arguments: Any) -> Tensor:
        return settle(_run([self], arguments))


class SwappedStack(FusedForm):
    """An encoder or decoder that also fuses from each layer into the next, and into its norm."""

    def is_intact(self) -> bool:
        stack = cast(Encoder, self)
        return (
            super().is_intact()
            and len(stack.layers) > 0
            and all(fuses_into_parent(layer, SwappedLayer) for layer in stack.layers)
        )

    def takes(self, *arguments: Any) -> bool:
        return _same_batch(arguments[: len(arguments) // 2])

    def fused(self, *arguments: Any) -> Tensor:
        stack = cast(Encoder, self)
        return normalize(_run(list(stack.layers), arguments), stack.norm, for_gemm=False)[0]


def _same_batch(inputs: Sequence[Any]) -> bool:
    return all(
        isinstance(x, Tensor) and x.dim() == 3 and x.size(0) == inputs[0].size(0) for x in inputs
    )


def _run(layers: Sequence[nn.Module], arguments: Sequence[Any]) -> Stream:
    """`arguments` are `(x, mask)` or `(x, memory, source_mask, target_mask)`."""
    attends = [wiring.self_attention(wiring.Padded(arguments[-1]), _LINEARS)]
    if len(arguments) == 4:
        memory = _LINEARS.split(arguments[1], wiring.memory_projections(layers))
        attends.append(wiring.cross_attention(memory, wiring.Padded(arguments[2]), _LINEARS))
    return wiring.run_layers(layers, arguments[0], attends, _LINEARS)
