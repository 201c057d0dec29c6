# SEAM in every box and class branch (Yu et al., 2022).
_target_: rsablate.models.heads.SEAMHead
