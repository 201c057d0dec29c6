# EMA, efficient multi-scale attention (Ouyang et al., 2023).
_target_: rsablate.models.attention.EfficientMultiScaleAttention
groups: 8  # the number of channel groups, which must divide the channel count
