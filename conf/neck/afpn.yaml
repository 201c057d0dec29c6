# AFPN: asymptotic feature pyramid (Yang et al., 2023).
_target_: rsablate.models.necks.AFPN
