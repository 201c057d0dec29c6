"""Batch augmentation: parameters are sampled on the host as a plan, which is then rendered to pixels."""
