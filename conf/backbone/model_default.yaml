# The base model's own backbone.
