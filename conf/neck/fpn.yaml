# FPN: the base model's top-down path alone (Lin et al., 2017).
_target_: rsablate.models.necks.FPN
