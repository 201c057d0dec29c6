# LSCD, convolutions shared by all levels as in FCOS (Tian et al., 2019).
_target_: rsablate.models.heads.SharedConvHead
