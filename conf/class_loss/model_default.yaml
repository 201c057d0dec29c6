# The base model's own class loss.
