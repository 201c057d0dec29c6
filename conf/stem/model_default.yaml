# The base model's own stem.
