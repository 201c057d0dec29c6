# ASF: attentional scale sequence fusion (Kang et al., 2024).
_target_: rsablate.models.necks.ASF
