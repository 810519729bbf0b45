"""LayerNorm and RMSNorm, alone or after dropout and a residual sum."""
