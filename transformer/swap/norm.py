"""The norm rule: any module that turns out to be LayerNorm, RMSNorm or the unbiased-std norm."""

import functools
import inspect
import itertools
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fusedformer.kernels.norm.api import layer_norm, rms_norm
from fusedformer.kernels.runtime.backend import DTYPES, autocast_dtype, uses_kernels, warn_fallback
from fusedformer.kernels.runtime.fallback import kernels_serve
from fusedformer.transformer.modules.nested import is_packed, nest, tokens_of
from fusedformer.transformer.modules.norm import LayerNorm, RMSNorm
from fusedformer.transformer.modules.projection import has_hooks, is_plain_tensor
from fusedformer.transformer.modules.sharded import on_shards, splits_rows
from fusedformer.transformer.swap.code import constants_in, methods_of, names_in
from fusedformer.transformer.swap.mechanism import original_class
from fusedformer.transformer.swap.plan import Change, LeftAlone, Plan
from fusedformer.transformer.swap.probe import attributes, compare, fingerprint, probe_copy, randn

_LABELS = {"layer": "LayerNorm", "rms": "RMSNorm", "unbiased_std": "LayerNorm (unbiased std)"}
_OTHER_NORMS = (nn.modules.batchnorm._NormBase, nn.GroupNorm, nn.LocalResponseNorm)
# Dividing by n or by n - 1 differs by 3e-5 at width 16,384.
_TOLERANCE = 5e-6
_LARGEST_PROBE = 1 << 18


class NormCall(NamedTuple):
    """The arguments of the fused op that equals one call of a norm module."""

    weight: Tensor | None
    bias: Tensor | None
    eps: float
    kind: str


class NormForm(NamedTuple):
    """What a norm module computes, and the attributes in which it keeps its operands."""

    kind: str
    shape: tuple[int, ...] | None  # None: the last dimension, of any size.
    weight: str | None
    bias: str | None
    eps: str | float  # An attribute, or a constant of the code.
    weight_offset: float = 0.0
    torch_dtypes: bool = False  # It returns the dtypes that torch.nn's norms do.
    switches: tuple[tuple[str, object], ...] = ()  # Other attributes it reads, as probed.

    def holds(self, module: nn.Module) -> bool:
        """Whether `module` is still set as it was for the probe."""
        return all(getattr(module, name) == value for name, value in self.switches)

    def call(self, module: nn.Module) -> NormCall:
        """Read the operands as they are now."""
        eps = getattr(module, self.eps) if isinstance(self.eps, str) else self.eps
        return NormCall(
            getattr(module, self.weight) if self.weight else None,
            getattr(module, self.bias) if self.bias else None,
            torch.finfo(torch.float32).eps if eps is None else eps,
            self.kind,
        )

    def run(self, x: Tensor, call: NormCall, out_dtype: torch.dtype | None) -> Tensor:
        """The fused op."""
        weight, bias, eps, kind = call
        shape = self.shape or x.shape[-1:]
        options: dict[str, Any] = {"weight_offset": self.weight_offset, "out_dtype": out_dtype}
        if kind == "rms":
            return rms_norm(x, shape, weight, eps, **options)
        unbiased = kind == "unbiased_std"
        return layer_norm(x, shape, weight, bias, eps, unbiased_std=unbiased, **options)


_result_dtypes: dict[tuple[object, ...], torch.dtype] = {}


class SwappedNorm(nn.Module):
    """Runs the fused op that `_norm_form` describes."""

    _norm_form: NormForm

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        # Every family has its own name for the one argument.
        given = (*args, *kwargs.values())
        if len(given) == 1 and isinstance(given[0], Tensor) and uses_kernels(given[0]):
            x = given[0]
            out = self._fused(tokens_of(x) if is_packed(x) else x)
            if out is not None:
                return nest(out, x) if x.is_nested else out
        return super().forward(*args, **kwargs)

    def _fused(self, x: Tensor) -> Tensor | None:
        form = self._norm_form
        if not form.holds(self):
            warn_fallback("a norm's settings have changed since the swap; unswap and swap again")
            return None
        call = form.call(self)
        rank = len(form.shape) if form.shape else 1
        sharded = splits_rows(x, rank) and x.dtype in DTYPES
        if not (sharded or kernels_serve(x, call.weight, call.bias)):
            return None
        if x.dim() == 0 or (form.shape is not None and x.shape[-rank:] != form.shape):
            return None  # The original knows best whether that broadcasts or is an error.
        dtype = self.result_dtype(x, call)
        if not sharded:
            return form.run(x, call, dtype)

        def on_shard(rows: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
            return form.run(rows, NormCall(weight, bias, call.eps, call.kind), dtype)

        return on_shards(on_shard, x, call.weight, call.bias)

    def result_dtype(self, x: Tensor, call: NormCall) -> torch.dtype | None:
        """The dtype that the original returns for `x`; None where torch.nn's rule applies.

        Families cast in different orders, and autocast joins in, so the original is asked, once.
        """
        if self._norm_form.torch_dtypes:
            return None
        if torch.compiler.is_compiling():  # Only the dtype is used, so the work is compiled away.
            dtype: torch.dtype = super().forward(x.detach()).dtype
            return dtype
        weight = None if call.weight is None else call.weight.dtype
        bias = None if call.bias is None else call.bias.dtype
        key = (type(self), x.dtype, weight, bias, x.is_cuda, autocast_dtype(x))
        if key not in _result_dtypes:
            with torch.no_grad():
                _result_dtypes[key] = super().forward(x).dtype
        return _result_dtypes[key]


def fusable_norm(module: nn.Module) -> NormCall | None:
    """What `module` computes right now, if `add_norm` may do that without calling it."""
    if isinstance(module, SwappedNorm):
        form = module._norm_form
    elif type(module) is LayerNorm or type(module) is RMSNorm:
        form = _stock_form(module)
    else:
        return None
    if (
        has_hooks(module)
        or form.weight_offset
        or len(form.shape or ()) > 1
        or not form.holds(module)
    ):
        return None
    call = form.call(module)
    return call if is_plain_tensor(call.weight) and is_plain_tensor(call.bias) else None


def examine_norm(module: nn.Module, plan: Plan) -> Change | None:
    """The rule."""
    cls = original_class(module)
    if cls.forward in (LayerNorm.forward, RMSNorm.forward):
        return None
    if cls.forward in (nn.LayerNorm.forward, nn.RMSNorm.forward):
        form = _stock_form(module)
    elif _resembles_norm(module):
        form = plan.once(("norm", fingerprint(module)), lambda: _identify(module))
    else:
        return None
    return Change(_LABELS[form.kind], SwappedNorm, {"_norm_form": form})


def _stock_form(module: Any) -> NormForm:
    shape = tuple(module.normalized_shape)
    if isinstance(module, nn.RMSNorm):
        return NormForm("rms", shape, "weight", None, "eps", torch_dtypes=True)
    kind = "unbiased_std" if isinstance(module, LayerNorm) and module.unbiased_std else "layer"
    return NormForm(kind, shape, "weight", "bias", "eps", torch_dtypes=True)


def _resembles_norm(module: nn.Module) -> bool:
    if isinstance(module, _OTHER_NORMS) or any(True for _ in module.children()):
        return False
    named = "norm" in type(module).__name__.lower() and not isinstance(module, nn.Linear)
    vectors = [parameter.dim() == 1 for parameter in module.parameters()]
    has_eps = any("eps" in name.lower() for name in attributes(module))
    built_like_one = has_eps and any(vectors) and all(vectors) and not module._buffers
    return named or built_like_one or isinstance(module, nn.LayerNorm | nn.RMSNorm)


def _identify(module: nn.Module) -> NormForm:
    parameters = dict(module.named_parameters(remove_duplicate=False))
    shapes = {tuple(parameter.shape) for parameter in parameters.values()}
    unknown = [name for name, _ in module.named_buffers()]
    if unknown or len(parameters) > 2 or len(shapes) > 1 or () in shapes:
        held = ", ".join([*parameters, *unknown])
        raise LeftAlone(f"it holds more than a weight and a bias of one shape: {held}")
    if len(inspect.signature(original_class(module).forward).parameters) != 2:
        raise LeftAlone("its forward takes more than the input")
    declared = getattr(module, "normalized_shape", None)
    shape = next(iter(shapes), tuple(declared) if isinstance(declared, tuple | list) else None)
    if torch.Size(shape or ()).numel() > _LARGEST_PROBE:
        raise LeftAlone(f"it is too large to probe: {shape}")

    read = {name for each in methods_of(original_class(module)).values() for name in names_in(each)}
    # Every rank would probe with the same numbers, so averaging over ranks would not show.
    if any(re.search("all_?reduce|all_?gather|reduce_from|distributed", name) for name in read):
        raise LeftAlone("it communicates with other ranks")

    twin = probe_copy(module)
    form = next((form for form in _candidates(twin, shape) if _passes(twin, form)), None)
    if form is None:
        raise LeftAlone("it matches none of LayerNorm, RMSNorm and the unbiased-std norm")
    _confirm(twin, form)
    switches = tuple(
        (name, value)
        for name, value in attributes(module).items()
        if name in read and name != form.eps and isinstance(value, int | float | str | None)
    )
    return form._replace(switches=switches)


def _candidates(twin: nn.Module, shape: tuple[int, ...] | None) -> Iterator[NormForm]:
    def small(value: object) -> bool:
        return isinstance(value, float) and 0 <= value < 0.1

    named: list[str | float] = [name for name, value in attributes(twin).items() if small(value)]
    named.sort(key=lambda name: "eps" not in str(name).lower())
    methods = methods_of(type(twin)).values()
    written = [value for method in methods for value in constants_in(method) if small(value)]
    epsilons = dict.fromkeys([*named, *written, 1e-5])
    names = [name for name, _ in twin.named_parameters(remove_duplicate=False)]
    roles = dict.fromkeys(itertools.permutations([*names, None, None][:2]))
    for kind, (weight, bias), eps, offset in itertools.product(_LABELS, roles, epsilons, (0, 1)):
        if not (kind == "rms" and bias) and not (offset and not weight):
            yield NormForm(kind, shape, weight, bias, eps, float(offset))


def _compare(twin: nn.Module, form: NormForm, cases: dict[str, Tensor], **options: Any) -> None:
    """Compare on each input, with the gradients of the parameters too."""
    names = [name for name, _ in twin.named_parameters(remove_duplicate=False)]
    scales = options.pop("scales", 1)

    def with_parameters(function: Any, x: Tensor, *parameters: Any) -> Any:
        twin._parameters.update(zip(names, parameters, strict=True))
        return function(x * scales)

    def fused(x: Tensor) -> Tensor:
        dtype = twin(x).dtype if x.dtype != torch.float32 else None
        return form.run(x, form.call(twin), dtype)

    arguments = {
        description: (x, *(randn(*x.shape[-len(form.shape or ()) :], dtype=x.dtype) for _ in names))
        for description, x in cases.items()
    }
    compare(
        functools.partial(with_parameters, twin),
        functools.partial(with_parameters, fused),
        arguments,
        **{"tolerance": _TOLERANCE, **options},
    )


def _compare_all_scales(twin: nn.Module, form: NormForm, gradients: bool) -> None:
    """Rows from 1e-12 to 1e4: somewhere among them eps matters, and so does where it goes."""
    shape = form.shape or (24,)
    scales = torch.logspace(-12, 4, 17, dtype=torch.float32).view(-1, *[1] * len(shape))
    rows = {"rows of tiny and huge variance": randn(1, 17, *shape) + 0.5}
    _compare(twin, form, rows, scales=scales, gradients=gradients)


def _passes(twin: nn.Module, form: NormForm) -> bool:
    try:
        _compare_all_scales(twin, form, gradients=False)
    except LeftAlone:
        return False
    return True


def _confirm(twin: nn.Module, form: NormForm) -> None:
    _compare_all_scales(twin, form, gradients=True)
    shape = form.shape or (40,)
    spiked = randn(2, 3, *shape)
    spiked.view(6, -1)[:, 0] = 100.0
    cases = {f"an input of rank {n + len(shape)}": randn(*[2] * n, *shape) for n in (1, 3, 4)}
    _compare(twin, form, {**cases, "rows with an outlier": spiked})
    half = {"bfloat16": randn(2, 3, *shape, dtype=torch.bfloat16)}
    _compare(twin, form, half, gradients=False, tolerance=0.05)
    _compare(twin.train(), form, {"a training step": randn(2, 3, *shape)})
