# ASPP, parallel dilated convolutions and a global pool (Chen et al., 2017).
_target_: rsablate.models.pooling.ASPP
dilations: [6, 12, 18]  # the dilation of each 3×3 branch
