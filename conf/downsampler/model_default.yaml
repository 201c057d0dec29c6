# The base model's own downsamplers.
