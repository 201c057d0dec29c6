"""Many runs: the request, its plan, the Hydra sweeper, scheduling, progress and launchers."""
