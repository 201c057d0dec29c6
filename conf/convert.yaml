defaults:
  - data: demo
  - _self_

format: yolo  # or coco
out: null     # a new or empty directory; null is converted/KIND-FORMAT-FINGERPRINT
