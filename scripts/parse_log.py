#!python
import sys

from recaffe.cli.main import parse_log

if __name__ == "__main__":
    sys.exit(parse_log())
