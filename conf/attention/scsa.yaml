# SCSA, spatial and channel synergistic attention (Si et al., 2024).
_target_: rsablate.models.attention.SCSA
kernels: [3, 5, 7, 9]  # the filter length of each channel group
window: 7              # of the average pool before the channel self-attention
heads: 1               # the head count, lowered to a divisor of the channel count
