# VoVGSCSP, a CSP block of GSConv bottlenecks (Li et al., 2022).
_target_: rsablate.models.blocks.VoVGSCSP
