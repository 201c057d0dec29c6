"""The base models: functions that return a `Blueprint`, named after the model as in torchvision."""

from rsablate.models.bases.darknet import yolov3, yolov4
from rsablate.models.bases.yolo_11 import yolo11, yolo12, yolo26
from rsablate.models.bases.yolo_v3u import yolov3u
from rsablate.models.bases.yolo_v5 import yolov5
from rsablate.models.bases.yolo_v6 import yolov6
from rsablate.models.bases.yolo_v7 import yolov7, yolov7_tiny
from rsablate.models.bases.yolo_v8 import yolov8
from rsablate.models.bases.yolo_v9 import yolov9
from rsablate.models.bases.yolo_v10 import yolov10

__all__ = [
    "yolo11",
    "yolo12",
    "yolo26",
    "yolov3",
    "yolov3u",
    "yolov4",
    "yolov5",
    "yolov6",
    "yolov7",
    "yolov7_tiny",
    "yolov8",
    "yolov9",
    "yolov10",
]
