"""Run mmdet's tools/train.py with the metric added. This is equivalent to `detcurves train`."""

import sys

from detcurves_mm.cli.main import main

if __name__ == '__main__':
    raise SystemExit(main(['train', *sys.argv[1:]]))
