# CAA, context anchor attention with strip convolutions (Cai et al., 2024).
_target_: rsablate.models.attention.ContextAnchorAttention
kernel: 11  # the length of the strips
