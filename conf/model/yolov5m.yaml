# YOLOv5m, with anchors (Jocher, 2020).
defaults: [yolov5n, _self_]

widths: [48, 96, 192, 384, 768]
depths: [2, 4, 6, 2]
neck_widths: [192, 384, 768]
neck_depth: 2
