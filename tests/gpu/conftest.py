import gc

import pytest
import torch


@pytest.fixture(autouse=True)
def require_gpu():
    """These tests run only on request, so a missing GPU is a failure and not a skip."""
    if not torch.cuda.is_available():
        pytest.exit("torch sees no CUDA device. `python -m rsablate.doctor` says why.", returncode=1)
    yield
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(1.0)
