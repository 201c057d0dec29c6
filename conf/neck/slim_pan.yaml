# Slim-neck: GSConv and VoVGSCSP on the bottom-up path (Li et al., 2022).
_target_: rsablate.models.necks.SlimPAN
extent: bottom_up  # or whole: the top-down blocks too
