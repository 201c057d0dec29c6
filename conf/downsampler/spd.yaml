# SPD-Conv, space-to-depth and a convolution of stride 1 (Sunkara and Luo, 2022).
_target_: rsablate.models.downsamplers.SpaceToDepthConv
kernel: 3  # the kernel size of the convolution
