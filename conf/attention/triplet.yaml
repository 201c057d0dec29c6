# Triplet attention, one gate for each pair of axes (Misra et al., 2021).
_target_: rsablate.models.attention.TripletAttention
kernel: 7  # the kernel size of each gate
