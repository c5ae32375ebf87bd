#!python
import sys

from recaffe.cli.main import draw_net

if __name__ == "__main__":
    sys.exit(draw_net())
