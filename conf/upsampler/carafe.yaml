# CARAFE, content-aware reassembly (Wang et al., 2019).
_target_: rsablate.models.upsamplers.CARAFE
hidden: 64
window: 5
kernel: 3
