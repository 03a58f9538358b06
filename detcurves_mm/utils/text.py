"""Formatting of names for display."""

MAX_NAME_LENGTH = 22


def sanitize_text(text: str) -> str:
    """Replace each line break or other non-printable character in `text` with a space."""
    return ''.join(character if character.isprintable() else ' ' for character in text)


def truncate_name(name: str) -> str:
    """Sanitize `name`, and elide its middle if it exceeds `MAX_NAME_LENGTH` characters."""
    name = sanitize_text(name)
    return name if len(name) <= MAX_NAME_LENGTH else f'{name[:10]}…{name[11 - MAX_NAME_LENGTH :]}'


def format_metric_label(key: str, higher_is_better: bool | None) -> str:
    """Return the metric's `key`, with a note if `higher_is_better` is False."""
    return f'{key} (lower is better)' if higher_is_better is False else key
