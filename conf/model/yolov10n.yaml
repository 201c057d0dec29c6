# YOLOv10n, without NMS (Wang et al., 2024).
_target_: rsablate.models.bases.yolov10
widths: [16, 32, 64, 128, 256]
depths: [1, 2, 2, 1]
neck_widths: [64, 128, 256]
neck_depth: 1
family: v8
nms_iou: 0.7
loss: {box: 7.5, cls: 0.5, dfl: 1.5}
