"""A stand-in for CUDA graphs on the CPU, with their pitfalls.

Like a capture, recording has no effect. Like a replay, repeating runs no Python:
every number and every address is as it was when recorded.
"""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from fusedformer.transformer import graphs


class Tape(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls, self.overwritten = [], []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        given = {**dict(zip((a.name for a in op._schema.arguments), args, strict=False)), **kwargs}
        for argument in op._schema.arguments:
            if argument.alias_info is not None and argument.alias_info.is_write:
                for tensor in tree_leaves(given.get(argument.name, [])):
                    self.overwritten.append((tensor.data, tensor.clone()))
        result = op(*args, **kwargs)
        if op.namespace == "aten" and not op.is_view and torch.Tag.inplace_view not in op.tags:
            self.calls.append(frozen((op, args, kwargs, result)))
        return result


def frozen(call):
    """The same memory, under tensors that later changes of shape or ownership do not reach."""
    return torch.utils._pytree.tree_map_only(torch.Tensor, lambda tensor: tensor.data, call)


class CpuRecorder:
    def rehearse(self, step):
        return step()

    def record(self, step):
        with torch.random.fork_rng(devices=[]), Tape() as tape:
            output = step()
        for tensor, before in reversed(tape.overwritten):
            tensor.copy_(before)

        def replay():
            with torch.no_grad(), torch.autocast("cpu", enabled=False):
                for op, args, kwargs, recorded in tape.calls:
                    fresh = tree_leaves(op(*args, **kwargs))
                    for old, new in zip(tree_leaves(recorded), fresh, strict=True):
                        if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                            old.copy_(new)
            return output

        return replay


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def graph_device(request, monkeypatch):
    """A device with graphs: the CPU's PyTorch path under the stand-in, and any GPU."""
    if request.param == "cpu":
        monkeypatch.setattr(graphs, "recorder_for", lambda device: CpuRecorder())
    return torch.device(request.param)
