# Size ratio to the anchors, as in YOLOv5; needs an anchor head (Jocher, 2020).
_target_: rsablate.losses.RatioAssigner
