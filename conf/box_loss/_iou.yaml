# Keys of every box loss but nwd. Their defaults have no effect. See docs/losses.md.
inner_ratio: 1.0  # Inner-IoU: the IoU term compares boxes scaled by this factor, such as 0.7
focaler_interval: [0, 1]  # Focaler-IoU: the IoU term is mapped from this interval to 0..1, such as [0,0.95]
nwd_weight: 0.0  # the fraction of the loss that is NWD, such as 0.5
nwd_constant: 12.8  # pixels; the constant of that NWD
