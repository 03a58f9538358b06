"""Run mmdet's tools/test.py with the metric added. This is equivalent to `detcurves test`."""

import sys

from detcurves_mm.cli.main import main

if __name__ == '__main__':
    raise SystemExit(main(['test', *sys.argv[1:]]))
