# RepVGG, parallel 3×3 and 1×1 convolutions that fold into one (Ding et al., 2021).
_target_: rsablate.models.downsamplers.StridedRepConv
