# CA, coordinate attention on rows and columns (Hou et al., 2021).
_target_: rsablate.models.attention.CoordinateAttention
reduction: 32  # the ratio of the channels to the hidden channels
