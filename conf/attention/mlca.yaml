# MLCA, mixed local channel attention (Wan et al., 2023).
_target_: rsablate.models.attention.MixedLocalChannelAttention
cells: 5      # the number of grid cells along each side
kernel: null  # the number of neighbouring channels; null derives it from the channel count
