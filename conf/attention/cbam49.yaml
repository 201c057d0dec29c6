# CBAM with a 49×49 kernel, which has the parameter count in SCS-YOLO's Table 3 (Kuang et al., 2025).
_target_: rsablate.models.attention.CBAM
reduction: 16        # the ratio of the channels to the hidden channels
kernel: 49           # the kernel size of the spatial gate
mlp_bias: false      # whether the channel gate has biases
spatial_norm: false  # whether the spatial gate has batch normalisation instead of a bias
