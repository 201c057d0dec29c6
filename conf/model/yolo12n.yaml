# YOLO12n, with area attention (Tian et al., 2025).
_target_: rsablate.models.bases.yolo12
widths: [16, 32, 64, 128, 256]
neck_widths: [64, 128, 256]
family: v8
nms_iou: 0.7
loss: {box: 7.5, cls: 0.5, dfl: 1.5}
