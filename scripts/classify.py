#!python
import sys

from caffe._classify import main

if __name__ == "__main__":
    sys.exit(main())
