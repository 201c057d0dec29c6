"""The score command: stored runs on other data and under simulated conditions."""
