"""What the rules for the two reference models share."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from torch import Tensor, nn

from fusedformer.kernels.runtime.torch_compat import own_children
from fusedformer.transformer.models.positions import rotate
from fusedformer.transformer.modules.norm import LayerNorm, RMSNorm
from fusedformer.transformer.modules.rotary import RotaryEmbedding
from fusedformer.transformer.swap.plan import Part, Plan
from fusedformer.transformer.swap.reader.reading import Reader
from fusedformer.transformer.swap.report import LeftAlone


def has_children(module: nn.Module, *names: str) -> bool:
    """Whether `module` has at least these submodules."""
    return all(own_children(module).get(name) is not None for name in names)


def require_swapped(plan: Plan, children: Iterable[nn.Module], part: Part) -> None:
    """Leave a block alone unless each of `children` is to be swapped, or is fused as it is."""
    for child in children:
        if type(child) not in (LayerNorm, RMSNorm) and not plan.rule_for(child, part):
            raise LeftAlone(f"the {type(child).__name__} in it is not swapped")


class Rotation(NamedTuple):
    """Our models' `rotate` with the module's `rotary`, or with None no rotation."""

    rotate: Any
    rotary: nn.Module | None

    def formula(self, x: Tensor) -> Any:
        return x if self.rotary is None else self.rotate(x, self.rotary)


def read_rotation(reader: Reader, module: Any) -> Rotation:
    """What the wiring does with `module.rotary`, which pasted classes do not have."""
    rotary = getattr(module, "rotary", None)
    if rotary is not None and reader.require_class(rotary) is not RotaryEmbedding:
        raise LeftAlone("its `rotary` is not fusedformer's RotaryEmbedding")
    reader.opaque.append(rotate)
    return Rotation(reader.see(reader.guard.constant(rotate), rotate), rotary)
