"""Parsing of a darknet .cfg file into sections and options, with line numbers for errors."""

import re
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, NoReturn

from ..formats.text_table import truncate_repr
from ..utils.errors import InputError
from ..utils.fileio import read_bytes

MAX_CFG_BYTES = 10**7
_NUMBER_PATTERN = re.compile(r'[-+]?(\d{1,9}(\.\d*)?|\.\d+)(e[-+]?\d)?', re.ASCII | re.IGNORECASE)


class Option(NamedTuple):
    """The unparsed value of a `key=value` line, and its line number."""

    value: str
    line: int


@dataclass
class Section:
    """A `[kind]` header and its options. The getters record which keys were read."""

    path: Path
    line: int
    kind: str
    options: dict[str, Option] = field(default_factory=dict)
    _read_keys: set[str] = field(default_factory=set)

    def raise_error(self, message: str, key: str = '') -> NoReturn:
        """Raise `InputError` with the line number of the option `key`, or else of the header."""
        line = self.options[key].line if key in self.options else self.line
        raise InputError(f'{self.path}, line {line}: [{self.kind}]: {message}')

    def get_choice(self, key: str, default: str, choices: Collection[str]) -> str:
        """Return the option `key`, which must be one of `choices`.

        A trailing comment is not stripped: darknet reads it as part of the value, does not
        recognize the result, and falls back to another value.
        """
        if (value := self._read_value(key) or default) not in choices:
            self.raise_error(
                f'{key}={truncate_repr(value)} is not supported; choose from {", ".join(choices)}',
                key,
            )
        return value

    def get_floats(self, key: str) -> list[float]:
        """Return the comma-separated numbers of the option `key`, or [] if it is missing."""
        if key not in self.options:
            return []
        value, *comment = re.split('[#;]', self._read_value(key), maxsplit=1)
        if key in ('layers', 'from') and ',' in ''.join(comment):
            self.raise_error(
                'darknet parses the commas in this comment as layer separators; remove it', key
            )
        tokens = (value.rstrip(',') if key == 'anchors' else value).split(',')
        if not all(map(_NUMBER_PATTERN.fullmatch, tokens)):
            self.raise_error(
                f'{key} must be comma-separated numbers, got {truncate_repr(value)}', key
            )
        return list(map(float, tokens))

    def get_ints(self, key: str) -> list[int]:
        """Return the comma-separated integers of the option `key`, or [] if it is missing."""
        values = self.get_floats(key)
        for value in values:
            if not value.is_integer():
                self.raise_error(f'{key} takes only integers, got {value}', key)
        return list(map(int, values))

    def get_float(self, key: str, default: float) -> float:
        """Return the single number of the option `key`, or `default` if it is missing."""
        values = self.get_floats(key) or [default]
        if len(values) > 1:
            self.raise_error(
                f'{key} takes one number, got {len(values)}; the decimal separator is a point', key
            )
        return values[0]

    def get_int(self, key: str, default: int) -> int:
        """Return the single integer of the option `key`, or `default` if it is missing."""
        self.get_float(key, default)  # rejects a list
        return (self.get_ints(key) or [default])[0]

    def check_unread_options(
        self, ignored_keys: Collection[str], unsupported_flags: Collection[str] = ()
    ) -> None:
        """Reject options that no getter has read, because they may change darknet's output.

        Args:
            ignored_keys: Options that have no effect on inference.
            unsupported_flags: Options that are accepted only with the value 0.
        """
        for key, option in self.options.items():
            if key in self._read_keys or key in ignored_keys:
                continue
            if key not in unsupported_flags or self.get_int(key, 0):
                text = truncate_repr(f'{key}={option.value}')
                self.raise_error(f'the option {text} is not supported', key)

    def _read_value(self, key: str) -> str:
        self._read_keys.add(key)
        return self.options[key].value if key in self.options else ''


def read_sections(path: Path) -> list[Section]:
    """Parse a cfg as darknet does: whitespace is ignored, and a repeated key keeps its first value.

    Args:
        path: The .cfg file.

    Returns:
        The sections in file order. The first is `[net]`.
    """
    if path.is_file() and path.stat().st_size > MAX_CFG_BYTES:
        raise InputError(
            f'{path}: a cfg can have at most {MAX_CFG_BYTES:,} bytes. Pass the .cfg file before '
            'the .weights file.'
        )
    sections: list[Section] = []
    for line_number, raw_line in enumerate(read_bytes(path).splitlines(), 1):
        # Comments may use any encoding; all other content is ASCII. 0x1a is DOS's end-of-file mark.
        line = ''.join(raw_line.decode(errors='replace').split()).rstrip('\x1a')
        key, separator, value = line.partition('=')
        if header := re.fullmatch(r'\[(\w+)\]([#;].*)?', line):
            sections.append(Section(path, line_number, header[1].lower()))
        elif not line or line[0] in '#;' or not (sections or separator):
            continue
        elif not (sections and separator):
            expected = 'key=value' if sections else '[net]'
            raise InputError(
                f'{path}, line {line_number}: expected {expected}, got {truncate_repr(line)}'
            )
        elif value:
            sections[-1].options.setdefault(key, Option(value, line_number))
    if not sections or sections[0].kind not in ('net', 'network'):
        raise InputError(f'{path}: not a darknet cfg: expected UTF-8 text that starts with [net]')
    return sections
