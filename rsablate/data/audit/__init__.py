"""The audit command: its analysis of a dataset, and its report."""
