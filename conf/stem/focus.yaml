# Focus: 2×2 pixel blocks moved into the channels, then a convolution (Jocher, 2020).
_target_: rsablate.models.blocks.Focus
kernel: 3
