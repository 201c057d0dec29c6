"""Checks of an option's keys. The builder adds the option and the stage to their errors."""


def check_positive_integers(**keys: int) -> None:
    """Raise ValueError unless the value of each keyword is an integer of at least 1."""
    for name, value in keys.items():
        if type(value) is not int or value < 1:
            raise ValueError(f"{name}={value} must be a positive integer")


def check_kernel_sizes(name: str, *sizes: int) -> None:
    """Raise ValueError unless the key `name` gives odd `sizes`, with which padding keeps a map's size."""
    if not sizes or any(type(size) is not int or size < 1 or size % 2 == 0 for size in sizes):
        raise ValueError(f"{name}={sizes[0] if len(sizes) == 1 else list(sizes)} must be odd and positive")


def check_channel_count(channels: int, multiple: int) -> None:
    """Raise ValueError unless `multiple` divides `channels`."""
    if channels % multiple:
        raise ValueError(f"the stage's {channels} channels must be a multiple of {multiple}")


def resolve_group_count(channels: int, name: str, limit: int) -> int:
    """Return the largest divisor of `channels` that is at most `limit`, the value of the key `name`."""
    check_positive_integers(**{name: limit})
    return max(count for count in range(1, min(limit, channels) + 1) if channels % count == 0)
