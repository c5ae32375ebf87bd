"""Fitting the OpenCL tests into minutes on PoCL, whose compiler takes a second over a product.

`pytest tests/backends --device opencl:0` does none of this: it runs every case, optimised.
"""

import os
from collections import Counter

DEVICE = "opencl:0"
UNOPTIMISED = "-cl-opt-disable"
# Of these tests' cases, every n-th runs.
STRIDES = {
    "test_large_reductions": 3,
    "test_matrix_product": 3,
    "test_convolution_and_its_gradients": 3,
    "test_every_tile": 5,
    "test_every_tile_of_sub_groups": 4,
    "test_every_tile_of_bytes": 11,
    "test_int8_convolution": 3,
}


def hurry():
    from recaffe.backends.opencl import programs  # Other devices' tests need no PyOpenCL.

    os.environ.setdefault("POCL_WORK_GROUP_SPECIALIZATION", "0")
    os.environ.setdefault("POCL_WORK_GROUP_METHOD", "loops")
    programs._OPTIONS.append(UNOPTIMISED)


def left_out(items):
    seen, dropped = Counter(), []
    for item in items:
        name = getattr(item, "originalname", "")
        if name in STRIDES and (DEVICE in item.name or item.path.parent.name == "opencl"):
            if seen[name] % STRIDES[name]:
                dropped.append(item)
            seen[name] += 1
    return dropped
