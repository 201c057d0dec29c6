# BiFormer's bi-level routing attention (Zhu et al., 2023).
_target_: rsablate.models.attention.BiLevelRoutingAttention
regions: 7  # the number of regions along each side
routes: 4   # the number of regions that each region attends to
heads: 8    # the head count, lowered to a divisor of the channel count
