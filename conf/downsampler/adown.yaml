# ADown, YOLOv9's parallel strided convolution and max pool (Wang et al., 2024).
_target_: rsablate.models.downsamplers.ADown
