#!python
import sys

from caffe._detect import main

if __name__ == "__main__":
    sys.exit(main())
