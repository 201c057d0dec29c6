# SPPCSPC, YOLOv7's pyramid pooling inside a CSP block (Wang et al., 2023).
_target_: rsablate.models.pooling.SPPCSPC
