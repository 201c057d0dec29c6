# YOLO11s (Jocher and Qiu, 2024).
defaults: [yolo11n, _self_]

widths: [32, 64, 128, 256, 512]
neck_widths: [128, 256, 512]
