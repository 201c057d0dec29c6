# SEAM, YOLO-FaceV2's separated and enhancement attention (Yu et al., 2022).
_target_: rsablate.models.attention.SEAM
reduction: 16  # the ratio of the channels to the hidden channels
depth: 1       # the number of separable convolutions
