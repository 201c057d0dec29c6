# GhostConv, half of the channels from a depthwise convolution (Han et al., 2020).
_target_: rsablate.models.downsamplers.StridedGhostConv
