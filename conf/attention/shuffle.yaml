# SA, shuffle attention in channel groups (Zhang and Yang, 2021).
_target_: rsablate.models.attention.ShuffleAttention
groups: 8  # the group count, lowered to a divisor of half the channel count
