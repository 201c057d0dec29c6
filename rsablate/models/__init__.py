"""Detectors and their slots, in plain torch.

Import nothing here: config parsing and reports import `slots` and `migration`, which must not load torch.
"""
