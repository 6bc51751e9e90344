"""Parses device names."""

import re

from mmedge.runtime.errors import MmedgeError


def parse_device_index(device: str) -> int | None:
    """Returns the CUDA device index, or None for the CPU."""
    match = re.fullmatch(r"cpu|cuda(?::(\d+))?", device.lower())
    if not match:
        raise MmedgeError(f"{device!r} is not a device. Expected cpu, cuda or cuda:N.")
    return None if match[0] == "cpu" else int(match[1] or 0)
