"""Attention that goes through Transformers' interface.

The module's own code runs, and asks a registry of ours for its attention function. That asks the
real one, and wraps what it gets if it is an implementation that we know. Configs stay as they are,
and the meaning is that of the implementation which the config selects at the time of the call.
"""

import functools
from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from fusedformer.kernels.attention.routing import Backend, routed_attention
from fusedformer.kernels.runtime.backend import MAX_HEAD_DIM, autocast_dtype, uses_kernels
from fusedformer.kernels.runtime.fallback import kernels_serve, warn_fallback
from fusedformer.kernels.runtime.torch_compat import forward_hooks
from fusedformer.transformer.fused.guard import Guard, original_class
from fusedformer.transformer.modules.sharded import on_shards, splits_heads
from fusedformer.transformer.swap.deferred import Deferred
from fusedformer.transformer.swap.formula import ReadingRule
from fusedformer.transformer.swap.plan import Plan
from fusedformer.transformer.swap.reader.reading import Reader
from fusedformer.transformer.swap.rebind import find_globals
from fusedformer.transformer.swap.report import LeftAlone
from fusedformer.transformer.swap.rules.huggingface import compat
from fusedformer.transformer.swap.rules.huggingface.eager import Eager, read_eager
from fusedformer.transformer.swap.rules.huggingface.packing import attend_packed, packed_mask
from fusedformer.transformer.swap.rules.sdpa import require_stock_sdpa

# Tensors that models pass to every layer. They are understood, do not bear on attention, or have
# already gone into the mask.
_KNOWN_TENSORS = frozenset(
    (
        *("s_aux", "position_bias", "cu_seq_lens_q", "cu_seq_lens_k", "max_length_q"),
        *("max_length_k", "position_ids", "cache_position", "seq_idx", "token_type_ids", "labels"),
        *("shift_labels", "num_items_in_batch", "logits_to_keep", "encoder_hidden_states"),
        "encoder_attention_mask",
    )
)
Result = tuple[Tensor, Tensor | None]


class InterfaceRule(ReadingRule):
    name, part, label = "transformers", "attention", "attention (Transformers interface)"

    def examine(self, module: nn.Module, plan: Plan) -> str | None:
        cls = original_class(module)
        found = plan.once((self, cls), lambda: find_globals(cls, _is_registry))
        if not found:
            return None
        head_dim = getattr(module, "head_dim", None)
        if isinstance(head_dim, int) and head_dim > MAX_HEAD_DIM:
            raise LeftAlone(f"its head dim is {head_dim}; the kernels take up to {MAX_HEAD_DIM}")
        implementation = compat.implementation_of(module)
        if implementation == "eager":
            return self.confirm(module, plan)
        if found[0][2].get(implementation) is not _stock_sdpa(Guard()):
            raise LeftAlone(_unknown(implementation))
        return self.label

    def read(self, reader: Reader) -> Eager:
        return read_eager(reader)

    def prepare(self, module: nn.Module) -> None:
        if compat.implementation_of(module) == "eager":
            super().prepare(module)

    def substitute(
        self, function: FunctionType, name: str, value: Any, guard: Guard, backend: Backend
    ) -> Any:
        return (
            _Registry(value, self, guard, backend) if _is_registry(function, name, value) else value
        )


def _is_registry(function: FunctionType, name: str, value: Any) -> bool:
    # Whole models look into it as well, to see which names are valid.
    is_validation = function.__module__ == "transformers.modeling_utils"
    return compat.is_attention_registry(value) and not is_validation


def _stock_sdpa(guard: Guard) -> Callable[..., Result]:
    require_stock_sdpa(guard)
    return compat.stock_sdpa(guard)


def _unknown(implementation: str) -> str:
    return f"its {implementation!r} attention is neither Transformers' own 'sdpa' nor 'eager'"


class _Registry:
    """What the module's code finds in place of `ALL_ATTENTION_FUNCTIONS`."""

    def __init__(self, real: Any, rule: InterfaceRule, guard: Guard, backend: Backend) -> None:
        self._real, self._rule, self._backend = real, rule, backend
        try:
            self._sdpa: Any = _stock_sdpa(guard)
        except LeftAlone:
            self._sdpa = None
        self._refuses_softcap = self._sdpa is not None and compat.refuses_softcap(self._sdpa)

    def get_interface(self, name: str, default: Callable[..., Result]) -> Callable[..., Result]:
        function = self._real.get_interface(name, default)
        if function is default:
            return functools.partial(self._as_eager, function)
        return self._as_sdpa if function is self._sdpa else functools.partial(_warn, name, function)

    def __getitem__(self, name: str) -> Callable[..., Result]:
        function = self._real[name]
        return self._as_sdpa if function is self._sdpa else functools.partial(_warn, name, function)

    def __contains__(self, name: str) -> bool:
        return name in self._real

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)

    def _as_sdpa(
        self, module: Any, query: Any, key: Any, value: Any, attention_mask: Any, **kwargs: Any
    ) -> Result:
        mask, causal = attention_mask, kwargs.get("is_causal")
        causal = bool(getattr(module, "is_causal", True) if causal is None else causal)
        bias = kwargs.get("position_bias")
        fuses = _kernels_serve(query, key, value, mask, kwargs)
        fuses = fuses and not (self._refuses_softcap and kwargs.get("softcap") is not None)
        options = {"scale": kwargs.get("scaling"), "dropout_p": kwargs.get("dropout", 0.0)}
        if kwargs.get("cu_seq_lens_q") is not None:
            if fuses and mask is None and bias is None and type(query) is Tensor:
                return attend_packed(*_alike(query, key, value), causal, kwargs, options), None
            mask = packed_mask(query, key, mask, causal, kwargs)
        if fuses:
            # A single query comes after all keys. More are top-left, as a static cache needs.
            causal = causal and mask is None and query.shape[2] > 1
            out = _attend(self._backend, query, key, value, mask, bias, None, causal, options)
            if out is not None:
                return out, None
        return self._sdpa(module, query, key, value, mask, **kwargs)  # type: ignore[no-any-return]

    def _as_eager(
        self,
        eager: Callable[..., Result],
        module: Any,
        query: Any,
        key: Any,
        value: Any,
        attention_mask: Any,
        *args: Any,
        **kwargs: Any,
    ) -> Result:
        mask = attention_mask
        if kwargs.get("cu_seq_lens_q") is not None:
            zero = query.new_zeros(()) if mask is None else mask
            mask = packed_mask(query, key, zero, False, kwargs)

        def original() -> Result:
            return eager(module, query, key, value, mask, *args, **kwargs)

        if not _kernels_serve(query, key, value, mask, kwargs):
            return original()
        form = self._rule.form(module)
        reason = form if isinstance(form, str) else _needs_eager(form, eager, mask, args, kwargs)
        if reason is not None:
            warn_fallback(reason)
            return original()
        given = {name: kwargs.get(name, default) for name, default in form.defaults.items()}
        options = {"scale": given.get("scaling"), "softcap": given.get("softcap")}
        options["dropout_p"] = given.get("dropout", 0.0) if module.training else 0.0
        bias = given.get("position_bias")
        out = _attend(self._backend, query, key, value, mask, bias, form.sinks, False, options)
        if out is None:
            return original()
        if torch.compiler.is_compiling() or type(query) is not Tensor:
            return out, None
        # Code above this module may yet look at the weights.
        shape = (out.shape[0], *query.shape[1:3], key.shape[2])
        return out, Deferred.of(lambda: original()[1], shape, out)


def _warn(name: str, function: Callable[..., Result], *args: Any, **kwargs: Any) -> Result:
    if any(isinstance(x, Tensor) and uses_kernels(x) for x in (*args, *kwargs.values())):
        warn_fallback(_unknown(name))
    return function(*args, **kwargs)


def _kernels_serve(q: Any, k: Any, v: Any, mask: Any, kwargs: dict[str, Any]) -> bool:
    if not (isinstance(q, Tensor) and uses_kernels(q)):
        return False
    for name, given in kwargs.items():
        if isinstance(given, Tensor) and name not in _KNOWN_TENSORS:
            warn_fallback(
                f"attention was given the tensor `{name}`, which the kernel does not know"
            )
            return False
    sharded = type(q) is not Tensor and splits_heads(q, k, v)
    return sharded or kernels_serve(q, k, v, mask, head_dim=max(q.shape[-1], v.shape[-1]))


def _needs_eager(
    form: Eager, eager: object, mask: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> str | None:
    if kwargs.get("output_attentions") or compat.collects_attentions():
        return "output_attentions=True needs the attention weights, which the kernel never forms"
    if not all(map(compat.is_collecting_hook, forward_hooks(form.module))):
        return "a hook on eager attention may read its weights, which the kernel never forms"
    unscaled = (
        kwargs.get("scaling", form.defaults.get("scaling")) is None and not form.scales_itself
    )
    is_bool = mask is not None and not mask.is_floating_point()
    if form.function is not eager or args or unscaled or is_bool or form.others & kwargs.keys():
        return "eager attention was given arguments that it was not read with"
    return None


def _alike(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    if not q.dtype == k.dtype == v.dtype:
        dtype = autocast_dtype(q) or v.dtype
        q, k, v = q.to(dtype), k.to(dtype), v.to(dtype)
    if q.shape[0] == 1 != k.shape[0]:  # Learned queries are shared by the batch.
        q = q.expand(k.shape[0], -1, -1, -1)
    return q, k, v


def _attend(
    backend: Backend,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    bias: Tensor | None,
    sinks: Tensor | None,
    causal: bool,
    options: dict[str, Any],
) -> Tensor | None:
    """`[B, H, L, D]` to `[B, L, H, D]`, or None with a warning if the kernels refuse."""
    if bias is not None and bias.stride(-1) != 1:
        bias = bias.contiguous()  # T5 keeps heads innermost; every sample would pay for that.
    if mask is not None and mask.dtype != torch.bool:
        mask, bias = None, mask if bias is None else mask + bias
    if mask is not None and bias is not None:  # Then `sdpa` hides scores with a finite value.
        options = {**options, "blind_rows": "mean"}

    def run(q: Tensor, k: Tensor, v: Tensor, mask: Any, bias: Any, sinks: Any) -> Tensor:
        sinks = None if sinks is None else sinks.flatten()
        return routed_attention(
            q, k, v, backend=backend, mask=mask, bias=bias, sinks=sinks, causal=causal,
            q_offset=0 if causal else None, **options,
        )  # fmt: skip

    try:
        q, k, v = _alike(q, k, v)
        if type(q) is not Tensor and splits_heads(q, k, v):
            out = on_shards(
                run, q, k, v, mask, bias, None if sinks is None else sinks.view(-1, 1, 1)
            )
        else:
            out = run(q, k, v, mask, bias, sinks)
    except (ValueError, TypeError):
        warn_fallback("the kernels do not take the arguments of this attention")
        return None
    return out.transpose(1, 2).contiguous()
