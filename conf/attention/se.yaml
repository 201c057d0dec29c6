# SE, squeeze-and-excitation (Hu et al., 2018).
_target_: rsablate.models.attention.SqueezeExcite
reduction: 16  # the ratio of the channels to the hidden channels
