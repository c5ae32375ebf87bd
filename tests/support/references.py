"""Where the optional references are. Tests reach them through the fixtures of conftest.py."""

import os
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[2]
# Where `make caffe` installs it.
_CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
ORACLE = Path(os.environ.get("RECAFFE_ORACLE") or _CACHE / "recaffe-ci/oracle").absolute()
SHARED = Path(os.environ.get("RECAFFE_SHARED") or CHECKOUT.parent / "shared").absolute()
FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")
