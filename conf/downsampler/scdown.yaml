# SCDown, YOLOv10's pointwise and strided depthwise convolutions (Wang et al., 2024).
_target_: rsablate.models.downsamplers.SCDown
