_target_: rsablate.models.bases.yolov3
neck_widths: [128, 256, 512]
anchors:
  - [[10, 13], [16, 30], [33, 23]]
  - [[30, 61], [62, 45], [59, 119]]
  - [[116, 90], [156, 198], [373, 326]]
family: v5
nms_iou: 0.6
loss: {assigner: ratio, box: 0.05, obj: 1.0, cls: 0.5}
