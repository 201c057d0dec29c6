# YOLO26n, without NMS or box bins (Ultralytics, 2026). loss.dfl is the gain of its L1 term.
_target_: rsablate.models.bases.yolo26
widths: [16, 32, 64, 128, 256]
neck_widths: [64, 128, 256]
family: v8
nms_iou: 0.7
loss: {box: 7.5, cls: 0.5, dfl: 1.5}
