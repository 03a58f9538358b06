"""Errors for invalid input, and findings for results that are correct but need a note.

A message writes a public parameter in backticks, as in `image_sizes`. The command line prints the
corresponding flag instead.
"""

from collections.abc import Iterable
from dataclasses import dataclass


class InputError(ValueError):
    """Invalid input or option. The message gives the location, the cause and the remedy."""


@dataclass(frozen=True)
class Finding:
    """A note about a result: `kind` is a stable identifier, and `message` is for the user."""

    kind: str
    message: str


def check_count(count: int, noun: str, max_count: int) -> None:
    """Raise `InputError` if `count` exceeds `max_count`. `noun` names the counted items."""
    if count > max_count:
        raise InputError(f'there are {count:,} {noun}, and at most {max_count:,} can be evaluated')


def format_values(values: Iterable[object], max_count: int = 5) -> str:
    """Format the first `max_count` of `values` for a message.

    >>> format_values(['cat', 'dog', 7], max_count=2)
    "'cat', 'dog' and 1 more"
    """
    items = list(values)
    suffix = f' and {len(items) - max_count:,} more' if len(items) > max_count else ''
    return ', '.join(map(repr, items[:max_count])) + suffix
