# YOLOv9t, without the auxiliary branch (Wang et al., 2024).
_target_: rsablate.models.bases.yolov9
widths: [16, 32, 64, 96, 128]
neck_widths: [64, 96, 128]
depth: 3
family: v8
nms_iou: 0.7
loss: {box: 7.5, cls: 0.5, dfl: 1.5}
