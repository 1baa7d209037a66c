"""Temporary environment variables, for libraries that read a setting once, when they are first used."""

import contextlib
import os
from collections.abc import Iterator


@contextlib.contextmanager
def set_default_environment(**defaults: str) -> Iterator[None]:
    """Set environment variables inside the block only. Those that the user has set keep their values.

    Args:
        **defaults: The values, by variable name.
    """
    added = {name: value for name, value in defaults.items() if name not in os.environ}
    os.environ.update(added)
    try:
        yield
    finally:
        for name in added:
            os.environ.pop(name, None)
