# Powerful-IoU, with a penalty on the edges' distances (Liu, 2024).
defaults: [_iou, _self_]

_target_: rsablate.losses.PIoULoss
version: 2  # 1 has no focusing
focusing: 1.3  # the paper's lambda; version 2
