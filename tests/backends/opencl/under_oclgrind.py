"""Every kind of kernel under Oclgrind, on a device of 256 work-items and 32 KB of local memory.

    python -m tests.backends.opencl.under_oclgrind

It needs Debian's oclgrind and some minutes. It fails on a race, an access out of bounds, a
barrier that not all reach, or a wrong result.
"""

import os
import sys
import tempfile
from pathlib import Path
from unittest import mock

from recaffe import backends
from recaffe.backends import pipeline
from recaffe.backends.opencl import plans
from recaffe.backends.opencl.compiler import OpenClCompiler
from recaffe.backends.opencl.plans import Plan
from recaffe.graph.passes.memory import plan_memory
from recaffe.graph.views import View
from tests.backends import test_ops
from tests.backends.opencl.test_kernels import SMALL, check

DEVICE = "opencl:0"
ODD, EVEN = ((1, 5, 4, 3), 7, 1, 2, 1, 1), ((1, 8, 3, 3), 4, 1, 2, 1, 1)


def apart(layout, *rest):
    """Oclgrind knows the bounds of allocations only, so every buffer gets one to itself."""
    buffers = [b for s in layout.steps for b in s.scratch + [view.memory for view in s.outputs]]
    own = [View(buffer, 0, (), ()) for buffer in buffers if buffer.input is None]
    return plan_memory(layout._replace(outputs=[*layout.outputs, *own]), *rest)


def cases(hardware):
    def forced(plan, settings, *rest):
        with mock.patch.object(OpenClCompiler, "choose", lambda *_: plan):
            check(DEVICE, settings, *rest)

    for number, tile in enumerate(plans.tiles(hardware, "float")):
        yield forced, Plan(tile), (EVEN, ODD)[number % 2]
    yield forced, Plan(SMALL), ((1, 8, 5, 4), 8, 1, 3, 1, 1), 1e-2, "fp16"
    yield forced, Plan(SMALL), ((2, 3, 7, 6), 4, 1, 3, 2, 1)
    yield forced, Plan(SMALL), ((1, 32, 5, 4), 4, 2, (3, 1), 2, (1, 0), (2, 1))
    yield forced, Plan(SMALL, 40), ((1, 4, 24, 24), 4, 1, 1)
    for kernel, patch in ((3, 4), (5, 8)):
        yield forced, Plan(SMALL, 1, patch), ((1, 4, 5, 6), 4, 1, kernel, 1, (1, 2))
    for channels, *window in ((8, 3, 1, 1), (5, 3, 2, 1), (4, 6, 3, 2)):
        yield check, DEVICE, ((2, channels, 9, 10), channels, channels, *window)
    for seed in range(8):
        yield test_ops.test_maps_and_reductions_over_any_layout, DEVICE, seed
    for last in (False, True):
        yield test_ops.test_large_reductions, DEVICE, (2, 20, 13, 70), last
        yield test_ops.test_views_and_assembly, DEVICE, last
    for pool in test_ops.POOLS[2:5]:
        yield test_ops.test_pooling_and_its_gradients, DEVICE, pool
    yield test_ops.test_slices_that_lack_only_alignment, DEVICE, "int8"
    yield test_ops.test_gather_and_scatter, DEVICE, True
    yield test_ops.test_matrix_product, DEVICE, (9, 1, 17), True
    for test in (test_ops.test_random, test_ops.test_empty_tensors, test_ops.test_integer_types):
        yield test, DEVICE


def main(folder):

    (folder / "oclgrind.icd").write_text("/usr/lib/oclgrind/liboclgrind-rt-icd.so")
    log = folder / "log"
    os.environ.update(
        OCL_ICD_VENDORS=str(folder),
        RECAFFE_CACHE=str(folder),
        OCLGRIND_LOG=str(log),
        OCLGRIND_DATA_RACES="1",
        OCLGRIND_UNIFORM_WRITES="1",
        OCLGRIND_MAX_WGSIZE="256",
        OCLGRIND_LOCAL_MEM_SIZE="32768",
    )
    backend = backends.select(DEVICE)
    assert "Oclgrind" in backend.device.name
    with mock.patch.object(pipeline, "plan_memory", apart):
        for test, *arguments in cases(backend.hardware):
            print(test.__name__, *arguments, flush=True)
            test(*arguments)
            if complaints := log.read_text():
                return complaints[:4000]
    print("Oclgrind found nothing.")
    return 0


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        sys.exit(main(Path(name)))
