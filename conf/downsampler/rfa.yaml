# RFAConv, a convolution with receptive-field attention (Zhang et al., 2023).
_target_: rsablate.models.downsamplers.ReceptiveFieldConv
