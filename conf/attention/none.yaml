# No attention.
_target_: rsablate.models.attention.NoAttention
