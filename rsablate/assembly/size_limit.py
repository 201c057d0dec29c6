"""The limit on a detector's parameter count (docs/limits.md), enforced while the detector is built."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from rsablate.errors import UserError

MAX_PARAMETER_COUNT = 400_000_000


@contextmanager
def limit_parameter_count() -> Iterator[None]:
    """Raise a UserError as soon as the modules created in this context exceed MAX_PARAMETER_COUNT.

    A layer registers a parameter before it initialises it, so the memory of the last one is never written.
    """
    parameter_count = 0

    def count_parameter(module: nn.Module, name: str, parameter: nn.Parameter) -> None:
        nonlocal parameter_count
        parameter_count += 0 if nn.parameter.is_lazy(parameter) else parameter.numel()
        if parameter_count > MAX_PARAMETER_COUNT:
            raise UserError(
                f"The detector exceeds the limit of {MAX_PARAMETER_COUNT:,} parameters. Lower model.widths, "
                "model.depths, model.neck_widths or the size of a slot's module."
            )

    with register_module_parameter_registration_hook(count_parameter):
        yield
