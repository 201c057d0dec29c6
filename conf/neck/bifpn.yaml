# BiFPN with weighted sums at one width (Tan et al., 2020).
_target_: rsablate.models.necks.BiFPN
width: null  # the channels of every node; null is the model's at P3
