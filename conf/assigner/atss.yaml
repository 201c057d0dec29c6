# ATSS, by an IoU threshold adapted to each box (Zhang, 2020).
_target_: rsablate.losses.ATSSAssigner
top_k: 9  # candidate cells on each level
anchor_scale: 5.0  # without anchors, the side in cells of each cell's square; 8 in the paper
