"""Fuse a language model's output projection with its cross-entropy.

The model's own `forward` runs, with its shifts, divisors and auxiliary losses. Only its head is not
called: that returns a stand-in for the logits, on which `F.cross_entropy` runs the fused loss.

| File | Job |
|---|---|
| `flow` | reads the code that the logits pass through, and refuses any other use of them |
| `projection` | reads the head: a linear layer, perhaps under adapters |
| `logits` | the stand-in |
| `rule` | puts these together for one call |
"""
