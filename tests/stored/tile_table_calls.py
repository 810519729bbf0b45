"""The calls that `tiles-format-1.json` was tuned for. Release 0.1.0 wrote that table."""

import torch

import fusedformer as ff


def meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta", requires_grad=True)


def run_all():
    x, table = meta(4096, 768), torch.empty(2048, 32, device="meta")
    labels = torch.empty(4096, dtype=torch.long, device="meta")
    mask = torch.empty(2048, 2048, dtype=torch.bool, device="meta")
    long, short, wide = meta(2, 8, 2048, 64), meta(64, 8, 64, 64), meta(2, 8, 4096, 128)
    exact = meta(2, 8, 512, 64, dtype=torch.float32)
    outputs = [
        ff.layer_norm(x, 768, meta(768)),
        ff.add_norm(x, meta(4096, 768, dtype=torch.float32), meta(768), dropout_p=0.1)[0],
        ff.rope(long, table, table),
        ff.swiglu(x, x),
        ff.bias_relu_dropout(x, meta(768)),
        ff.linear_cross_entropy(x, meta(32000, 768), labels),
        ff.attention(wide, wide, wide, causal=True),
        ff.attention(long, long, long, mask=mask, dropout_p=0.1),
        ff.attention(long, long, long, rope=ff.RopeTables(table, table)),
        ff.attention(short, short, short),
        ff.attention(exact, exact, exact, bias=meta(8, 512, 512, dtype=torch.float32)),
    ]
    for out in outputs:
        out.backward(torch.empty_like(out))
    with torch.no_grad():
        ff.attention(meta(2, 32, 1, 128), wide, wide)
