"""One run: its id, the run store, its result, and training, loading and timing it."""
