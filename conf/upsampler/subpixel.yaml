# Sub-pixel convolution: a 1×1 convolution and pixel shuffle (Shi et al., 2016).
_target_: rsablate.models.upsamplers.SubPixel
