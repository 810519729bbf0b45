"""The condition for running a whole reference model through the fused wiring."""

from torch import nn

from fusedformer.transformer.models import encoder_decoder, gpt, positions
from fusedformer.transformer.modules.projection import has_hooks, is_plain_tensor
from fusedformer.transformer.modules.rotary import RotaryEmbedding
from fusedformer.transformer.swap.mechanism import original_class

_SOURCES = {encoder_decoder.__name__, gpt.__name__, positions.__name__}
_PARTS = {
    nn.Dropout,
    nn.Embedding,
    nn.LayerNorm,
    nn.Linear,
    nn.ModuleList,
    nn.ReLU,
    nn.Sequential,
    RotaryEmbedding,
}


def require_plain(model: nn.Module, expected: type[nn.Module]) -> None:
    """Raise unless reading `model`'s weights, in place of calling its modules, loses nothing."""
    if not isinstance(model, expected):
        raise TypeError(
            f"Expected fusedformer.transformer.{expected.__name__}, got {type(model).__name__}. "
            "For a pasted copy of the model, load its state dict into ours."
        )
    for name, module in model.named_modules():
        cls = original_class(module)
        if cls not in _PARTS and cls.__module__ not in _SOURCES:
            problem = f"is a {cls.__name__}"
        elif has_hooks(module):
            problem = "has a hook"
        elif not all(is_plain_tensor(parameter) for parameter in module._parameters.values()):
            problem = "is sharded or quantised"
        else:
            continue
        raise ValueError(
            f"Expected the reference model as it was built, but {name or 'the model'} {problem}, "
            "which this path would skip. Undo that, or use swap(model) and the model's forward."
        )
