# DCNv2, a deformable second convolution (Zhu et al., 2019).
_target_: rsablate.models.bottlenecks.DeformableBottleneck
