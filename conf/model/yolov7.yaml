_target_: rsablate.models.bases.yolov7
neck_widths: [128, 256, 512]
anchors:
  - [[12, 16], [19, 36], [40, 28]]
  - [[36, 75], [76, 55], [72, 146]]
  - [[142, 110], [192, 243], [459, 401]]
family: v7
nms_iou: 0.6
loss: {assigner: simota, box: 0.05, obj: 0.7, cls: 0.3}
