# YOLOv8m (Jocher et al., 2023).
defaults: [yolov8n, _self_]

widths: [48, 96, 192, 384, 576]
depths: [2, 4, 4, 2]
neck_widths: [192, 384, 576]
neck_depth: 2
