# RFAConv, receptive-field attention in the second convolution (Zhang et al., 2023).
_target_: rsablate.models.bottlenecks.ReceptiveFieldBottleneck
