"""The exception that promptlab raises for invalid input, and the checks that raise it."""

import difflib
import math
from collections.abc import Iterable
from numbers import Integral, Real

MAX_CHARACTERS = 1_000_000  # in one text


class PromptlabError(Exception):
    """A mistake in the input or the set-up. The message names the cause and the remedy."""


def build_name_error(kind: str, name: object, known_names: Iterable[str]) -> PromptlabError:
    """Build the error for an unknown name, with the nearest match as a hint.

    Args:
        kind: What the name refers to, such as "dtype".
        name: The name that was given.
        known_names: The valid names.
    """
    choices = list(known_names)
    matches = difflib.get_close_matches(str(name), choices, n=1)
    hint = f" Did you mean {matches[0]!r}?" if matches else ""
    return PromptlabError(f"Unknown {kind} {name!r}.{hint} Known: {', '.join(choices) or 'none yet'}.")


def check_counts(**values: object) -> None:
    """Refuse any value that is not an integer of at least 1.

    Args:
        **values: The values, by parameter name.
    """
    for name, value in values.items():
        if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < 1:
            raise PromptlabError(f"{name} must be an integer of at least 1, not {value!r}.")


def check_number(name: str, value: object, minimum: float = -math.inf) -> float:
    """Return the value as a float, or refuse it if it is not a finite number.

    Args:
        name: The parameter's name, for the message.
        value: The value to check.
        minimum: The smallest valid value.
    """
    if not isinstance(value, Real) or not math.isfinite(value) or float(value) < minimum:
        bound = "" if minimum == -math.inf else f" of at least {minimum:g}"
        raise PromptlabError(f"{name} must be a finite number{bound}, not {value!r}.")
    return float(value)
