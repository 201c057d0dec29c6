# AIFI, RT-DETR's transformer layer over the pixels (Zhao et al., 2024).
_target_: rsablate.models.pooling.AIFI
heads: 8                     # the head count, lowered to a divisor of the channel count
feed_forward_channels: 1024  # the hidden width of the feed-forward network
