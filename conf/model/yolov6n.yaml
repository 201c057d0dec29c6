# @package _global_
defaults:
  - override /upsampler: transposed

model:
  _target_: rsablate.models.bases.yolov6
  widths: [16, 32, 64, 128, 256]
  depths: [2, 4, 6, 2]
  neck_widths: [32, 64, 128]
  neck_depth: 4
  family: v8
  nms_iou: 0.7
  loss: {box: 7.5, cls: 0.5, dfl: 1.5}
