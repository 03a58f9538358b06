"""Parsing of numeric text."""

import random

import numpy as np

from detcurves_mm.formats import text_table

EDGE_CASE_TOKENS = [
    *('-0', '+1', '.5', '5.', '007', '1e', '1-2', '1.2.3', '1e999', '1_0', '', '1 2', '9' * 20),
]


def parse_to_bytes(text):
    try:
        return text_table._parse_numbers(text, text.count('\n') + 1).tobytes()
    except ValueError:
        return None


def test_fast_parser_matches_loadtxt(monkeypatch):
    rng = random.Random(0)
    for _ in range(500):
        tokens = [rng.choice(['%r', '%g', '%f ', '%.17E']) % rng.gauss(0, 99) for _ in range(12)]
        if rng.random() < 0.5:
            tokens[rng.randrange(12)] = rng.choice(EDGE_CASE_TOKENS)
        text = '\n'.join(' '.join(tokens[start : start + 4]) for start in (0, 4, 8))
        expected = parse_to_bytes(text)
        with monkeypatch.context() as patch:
            patch.setattr(text_table, 'MIN_FAST_PARSE_BYTES', 0)
            if set(tokens).isdisjoint(EDGE_CASE_TOKENS):
                patch.delattr(np, 'loadtxt')  # makes a fallback fail the test
            assert parse_to_bytes(text) == expected, text
