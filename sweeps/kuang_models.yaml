# Two datasets: give roots.rsod=DIR roots.nwpu=DIR, or select one with data=nwpu data.root=DIR.
title: Detectors on RSOD and NWPU VHR-10 (Kuang et al. 2025, Table 5)
table: models
published: kuang_table5
settings:
  baseline: YOLOv7-tiny
  recipe: reference
  epochs: 300
  batch_size: 16
  data.split: random
  data.ratios: [8, 0, 2]
  evaluation.confidence: best_f1
  evaluation.size_bins: [30, 60]
rows:
  YOLOv3: {model: yolov3}
  YOLOv4: {model: yolov4}
  YOLOv5s: {model: yolov5s}
  YOLOv7-tiny: {model: yolov7_tiny}
  YOLOv7: {model: yolov7}
  YOLOv8n: {model: yolov8n}
  SCS-YOLO: {preset: scs_yolo}
grid:
  data: [rsod, nwpu]
  seed: [0, 1, 2]
