# CSC on the pyramid-pooling output, then nearest upsampling (Kuang et al., 2025).
_target_: rsablate.models.upsamplers.Nearest
refine:
  _target_: rsablate.models.upsamplers.CSC
  reduction: 4
  order: slices  # or unshuffle, a control whose four branches are the identity
