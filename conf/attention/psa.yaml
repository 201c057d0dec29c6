# PSA, YOLOv10's self-attention on half of the channels (Wang et al., 2024).
_target_: rsablate.models.attention.PartialSelfAttention
depth: 1  # the number of transformer layers
