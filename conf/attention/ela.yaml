# ELA, efficient local attention on rows and columns (Xu and Wan, 2024).
_target_: rsablate.models.attention.EfficientLocalAttention
kernel: 7   # the length of the filter
groups: 16  # of the GroupNorm, lowered to a divisor of the channel count
