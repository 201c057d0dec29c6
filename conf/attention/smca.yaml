# SMCA, SCS-YOLO's channel gate and strip convolutions (Kuang et al., 2025).
_target_: rsablate.models.attention.SMCA
reduction: 16      # the ratio of the channels to the hidden channels
kernel: 5          # the size of the square depthwise convolution
strips: [3, 5, 7]  # the length of each pair of strip convolutions
