# The base model's own blocks.
