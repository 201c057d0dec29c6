# A 2×2 transposed convolution.
_target_: rsablate.models.upsamplers.Transposed
