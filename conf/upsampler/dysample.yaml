# DySample, learned sampling offsets (Liu et al., 2023).
_target_: rsablate.models.upsamplers.DySample
groups: 4
scope: 0.25
