# LSKA, large separable kernel attention (Lau et al., 2024).
_target_: rsablate.models.attention.LargeSeparableKernelAttention
kernel: 11  # the receptive field: 7, 11, 23, 35, 41 or 53
