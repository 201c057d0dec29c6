# ODConv, an omni-dimensional dynamic second convolution (Li et al., 2022).
_target_: rsablate.models.bottlenecks.DynamicBottleneck
