"""Reading the weights of linear layers, in place of calling them."""

import torch
from torch import nn
from torch.nn.utils import parametrizations

from fusedformer.transformer.fused.linears import Linears
from tests.transformer.swap.helpers import assert_same


def test_projections_join_only_when_nobody_could_tell():
    layers = (nn.Linear(4, 3), nn.Linear(4, 3))
    x = torch.randn(2, 4)

    def check(joined):
        outs, expected = Linears().split(x, layers), tuple(layer(x) for layer in layers)
        assert_same((outs, Linears().joined(x, layers)), (expected, torch.cat(expected, -1)))
        assert (outs[0]._base is not None and outs[0]._base is outs[1]._base) == joined

    check(joined=True)
    handle = layers[1].register_forward_hook(lambda module, args, out: -out)
    check(joined=False)
    handle.remove()
    check(joined=True)
    parametrizations.weight_norm(layers[0])
    check(joined=False)
