# CBAM, a channel gate and a spatial gate (Woo et al., 2018).
_target_: rsablate.models.attention.CBAM
reduction: 16       # the ratio of the channels to the hidden channels
kernel: 7           # the kernel size of the spatial gate
mlp_bias: true      # whether the channel gate has biases
spatial_norm: true  # whether the spatial gate has batch normalisation instead of a bias
