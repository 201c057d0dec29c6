# ECA, efficient channel attention (Wang et al., 2020).
_target_: rsablate.models.attention.EfficientChannelAttention
kernel: null  # from the channel count: 5 for 128 to 1024 channels
