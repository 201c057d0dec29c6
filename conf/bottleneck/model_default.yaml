# The base model's own bottlenecks.
