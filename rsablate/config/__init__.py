"""The command line and Hydra composition, ending in validated settings."""
