"""`python -m recaffe` is the `recaffe` command."""

import sys

from recaffe.cli.main import main

if __name__ == "__main__":
    sys.exit(main("recaffe", sys.argv[1:]))
