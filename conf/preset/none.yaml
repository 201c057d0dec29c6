# @package _global_
# No preset: the model and the slots keep their configured options.
