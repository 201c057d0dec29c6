"""A user's attention module that draws random numbers, logs its steps and fails on request."""

import json
import os
import signal
import time
from pathlib import Path

import psutil
import torch
from torch import nn

MODULE_DIRECTORY = Path(__file__).parent
EPOCH_BITS = 20
FAULTS = {
    "raise": lambda: [][0],
    "exhaust memory": lambda: torch.empty(1 << 50),
    "diverge": lambda: float("nan"),
    "die": lambda: psutil.Process().kill(),
    "ctrl-c": lambda: signal.raise_signal(signal.SIGINT),
    "terminate": lambda: signal.raise_signal(signal.SIGTERM),
}


class FaultInjector(nn.Module):
    def __init__(self, channels, name):
        super().__init__()
        self.name, self.gate = name, nn.Sequential(nn.Conv2d(channels, channels, 1), nn.Dropout(0.3))

    def forward(self, x):
        # Training seeds torch with the run's seed and the epoch; the checks before it use seed 0.
        seed, epoch = divmod(torch.initial_seed(), 1 << EPOCH_BITS)
        factor = self.apply_fault(seed, epoch + 1) if self.training and epoch else None
        return x * self.gate(x).sigmoid() * (factor or 1.0)

    def apply_fault(self, seed, epoch):
        with (MODULE_DIRECTORY / "steps.log").open("a") as steps:
            print(json.dumps([self.name, seed, epoch, os.getpid()]), file=steps)
        fault_file = MODULE_DIRECTORY / f"{self.name}.{epoch}.fault"
        fault = fault_file.read_text() if fault_file.exists() else "pause"
        while fault == "pause" and fault_file.exists():
            time.sleep(0.05)
        return FAULTS[fault]() if fault in FAULTS else None
