"""From a dataset directory to augmented batches."""
