"""Open the models that version 0.1 pickled after `swap`.

Those pickles name that version's mixins and what its probes had found. Each mixin stands for the
rule that replaced it. The findings are dropped, because the module is read again as it loads.
"""

import sys
from types import ModuleType
from typing import Any

from torch import nn

from fusedformer.transformer.modules.multihead import MultiheadAttention
from fusedformer.transformer.swap.mechanism import restore

_IMPLEMENTATION = "_attn_implementation_internal"


class _Dropped(tuple[Any, ...]):
    """Takes any fields, and is pickled again as an empty tuple."""

    def __new__(cls, *fields: Any) -> "_Dropped":
        return super().__new__(cls, fields)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return tuple, ()


class _Loan(_Dropped):
    """A swapped model held a copy of its config, set to an attention implementation of ours."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        config = vars(state["private"])
        if str(config.get(_IMPLEMENTATION)).startswith("fusedformer"):
            config[_IMPLEMENTATION] = state["at_swap"].get(_IMPLEMENTATION)


def _new_instance(cls: type[nn.Module], layers: tuple[_Dropped, ...]) -> nn.Module:
    mixins = [mixin for _, _, mixin, _ in layers]
    return restore(cls, ["multihead" if m is MultiheadAttention else m for m in mixins], "auto")


_OLD_NAMES: dict[str, dict[str, Any]] = {
    "swap.mechanism": {"_new_instance": _new_instance, "Layer": _Dropped},
    "swap.norm": {"SwappedNorm": "norm", "NormForm": _Dropped},
    "swap.rotary": {"CallsFusedRope": "rope", "RopeForm": _Dropped},
    "swap.sdpa_callers": {"CallsFusedSdpa": "sdpa"},
    "swap.huggingface.interface": {"SwappedAttention": "transformers"},
    # `_give_back` was only called by `unswap`, so any function can take its place.
    "swap.huggingface.configs": {"_Loan": _Loan, "_give_back": slice},
    "swap.small_blocks": {
        "TanhGelu": "gelu",
        "ProjectAddNorm": "add norm",
        "ReluFeedForward": "feed-forward",
        "GatedFeedForward": "feed-forward",
    },
    "swap.torch_nn": {
        "CallsSublayers": "no fast path",
        "FusedEncoderLayer": "torch.nn layer",
        "FusedDecoderLayer": "torch.nn layer",
        "FusedEncoder": "torch.nn stack",
    },
    "fused.form": {"Confirmed": _Dropped},
    "fused.encoder_decoder_modules": {
        "SwappedAttention": "annotated attention",
        "SwappedFeedForward": "feed-forward",
        "SwappedLayer": "annotated layer",
        "SwappedStack": "annotated stack",
    },
    "fused.gpt_modules": {
        "SwappedHeads": "gpt heads",
        "SwappedFeedForward": "feed-forward",
        "SwappedBlock": "gpt block",
        "SwappedBlocks": "gpt blocks",
    },
}


def provide_old_names() -> None:
    """Put them where `pickle` will look. Modules that still exist have to be imported first."""
    for path, names in _OLD_NAMES.items():
        name = f"fusedformer.transformer.{path}"
        vars(sys.modules.setdefault(name, ModuleType(name))).update(names)
