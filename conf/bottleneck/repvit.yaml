# RepViT, a foldable depthwise convolution and a feed-forward network (Wang et al., 2024).
_target_: rsablate.models.bottlenecks.RepViTBottleneck
squeeze_excite: false  # true adds squeeze-and-excitation after the depthwise convolution
