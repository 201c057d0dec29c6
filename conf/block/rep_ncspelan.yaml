# RepNCSPELAN4, YOLOv9's block (Wang et al., 2024).
_target_: rsablate.models.blocks.RepNCSPELAN
