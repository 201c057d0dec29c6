# Bilinear interpolation between pixel centres.
_target_: rsablate.models.upsamplers.Bilinear
