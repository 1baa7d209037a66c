"""The checks of the notebooks' exercises. A wrong or missing answer prints a line, and does not stop the notebook."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

MAX_PRINTED_CHARACTERS = 200


def check_function(function: Callable[..., Any], cases: Sequence[tuple[tuple, Any]], tolerance: float = 1e-4) -> None:
    """Print whether the reader's function gives the expected result in every case, or else the first that it fails.

    Args:
        function: The reader's function. It returns None while the exercise is not done.
        cases: Pairs of the arguments and the expected result: a text, a number, a tensor, or a sequence of those.
        tolerance: The largest error, as a fraction of the expected result's largest magnitude.
    """
    for number, (arguments, expected) in enumerate(cases, 1):
        result = function(*arguments)
        if result is None and number == 1:
            print("Not done yet.")
            return
        difference = _find_difference(result, expected, tolerance)
        if difference:
            print(f"Not yet: in case {number} of {len(cases)}, {difference}.")
            return
    print("Correct.")


def _find_difference(result: Any, expected: Any, tolerance: float) -> str:
    """Return a description of the first difference, or "" if there is none."""
    if isinstance(expected, tuple | list) and isinstance(result, tuple | list):
        if len(result) != len(expected):
            return f"expected {len(expected)} items, got {len(result)}"
        return next(filter(None, (_find_difference(*pair, tolerance) for pair in zip(result, expected))), "")
    # `tolist` also reads a tensor that is on a GPU, is in bfloat16 or requires a gradient.
    result, expected = (value.tolist() if hasattr(value, "tolist") else value for value in (result, expected))
    mismatch = f"expected {expected!r:.{MAX_PRINTED_CHARACTERS}}, got {result!r:.{MAX_PRINTED_CHARACTERS}}"
    if isinstance(expected, str):
        return "" if result == expected else mismatch
    try:
        values, expected_values = (np.asarray(value, dtype=float) for value in (result, expected))
    except (TypeError, ValueError):
        return mismatch
    if values.shape != expected_values.shape:
        return f"expected the shape {list(expected_values.shape)}, got {list(values.shape)}"
    errors = np.abs(values - expected_values)
    if (errors <= tolerance * np.abs(expected_values).max(initial=0)).all():
        return ""
    if not values.ndim:
        return mismatch
    index = np.unravel_index(errors.argmax(), errors.shape)
    return f"expected {expected_values[index]:.5g} at index {list(map(int, index))}, got {values[index]:.5g}"
