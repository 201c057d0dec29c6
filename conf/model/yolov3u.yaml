# YOLOv3 as the Ultralytics package ships it: YOLOv8's head, loss and recipe.
_target_: rsablate.models.bases.yolov3u
neck_widths: [128, 256, 512]
family: v8
nms_iou: 0.7
loss: {box: 7.5, cls: 0.5, dfl: 1.5}
