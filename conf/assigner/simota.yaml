# SimOTA, the lowest-cost predictions with a dynamic count, as in YOLOv7 (Ge, 2021).
_target_: rsablate.losses.SimOTAAssigner
