# HWD, a Haar wavelet transform and a 1×1 convolution (Xu et al., 2023).
_target_: rsablate.models.downsamplers.HaarDownsampler
