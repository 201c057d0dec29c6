# GSConv, a Ghost convolution with shuffled channels (Li et al., 2022).
_target_: rsablate.models.downsamplers.StridedGSConv
