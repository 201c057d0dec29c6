# YOLOv5n as the Ultralytics package ships it: YOLOv8's head, loss and recipe.
_target_: rsablate.models.bases.yolov5
widths: [16, 32, 64, 128, 256]
depths: [1, 2, 3, 1]
neck_widths: [64, 128, 256]
neck_depth: 1
anchors: null
family: v8
nms_iou: 0.7
loss: {box: 7.5, cls: 0.5, dfl: 1.5}
