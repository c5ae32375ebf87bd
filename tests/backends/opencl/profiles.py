"""What drivers say of GPUs that we lack, and planning the benchmark nets for those.

The figures were put together from public `clinfo` listings. Memory follows the machine, and is
that of a modest one.
"""

from dataclasses import dataclass, field
from types import SimpleNamespace
from unittest import mock

import pyopencl as cl
from google.protobuf import text_format

from benchmarks import nets
from recaffe import backends
from recaffe.backends.base import Options
from recaffe.backends.opencl import hardware
from recaffe.backends.opencl.backend import OpenClBackend
from recaffe.backends.opencl.compiler import OpenClCompiler
from recaffe.backends.opencl.executable import OpenClExecutable
from recaffe.formats.caffe.schema import pb
from recaffe.net.net import Net
from recaffe.solver.solver import Solver

MIB = 1 << 20
_SGD = {"base_lr": 1e-6, "momentum": 0.9, "weight_decay": 5e-4, "max_iter": 9}
_INTEL = (
    "cl_khr_fp16 cl_intel_subgroups cl_intel_required_subgroup_size cl_intel_device_attribute_query"
)


@dataclass(frozen=True)
class Profile:
    """Stands in for a PyOpenCL device."""

    name: str
    platform_name: str
    vendor_id: int
    max_compute_units: int
    max_work_group_size: int
    local_mem_size: int
    global_mem_size: int
    max_mem_alloc_size: int
    extensions: str = ""
    words: dict = field(default_factory=dict)
    host_unified_memory: bool = True
    type = cl.device_type.GPU
    # The least that OpenCL 1.2 allows.
    max_parameter_size = 1024

    @property
    def platform(self):
        return SimpleNamespace(name=self.platform_name)

    @property
    def max_work_item_sizes(self):
        return [self.max_work_group_size] * 3

    @property
    def hardware(self):
        return hardware.Hardware.of(self, lambda _, name: self.words[name])


def _intel(name, units, group, memory, largest, features, is_integrated=True):
    words = {
        hardware.SUB_GROUP_SIZES_INTEL: [8, 16, 32],
        hardware.FEATURE_CAPABILITIES_INTEL: [features],
    }
    limits = units, group, 65536, memory * MIB, largest * MIB
    return Profile(name, "Intel(R) OpenCL Graphics", 0x8086, *limits, _INTEL, words, is_integrated)


PROFILES = {
    "gen9": _intel("UHD Graphics 620", 24, 256, 3240, 1620, 0),
    "xe": _intel("Iris Xe Graphics", 96, 256, 6272, 2047, 1),
    "arc": _intel("Arc A380", 128, 1024, 5782, 2891, 3, is_integrated=False),
    "apu": Profile(
        "Ryzen 7 4700U", "AMD", 0x1002, 7, 256, 32768, 1741 * MIB, 435 * MIB, "cl_khr_fp16"
    ),
    "m1": Profile("Apple M1", "Apple", 0x1027F00, 8, 256, 32768, 5461 * MIB, 1024 * MIB),
    "mali": Profile(
        "Mali-G52", "ARM", 0x72120000, 2, 384, 32768, 3800 * MIB, 950 * MIB, "cl_khr_fp16"
    ),
}


# A sub-group of a whole group, made of barriers. Its memory must be declared within the kernel.
_BROADCAST = """
#define sub_group_broadcast(x, lane) \\
    (lanes[THREAD] = (x), BARRIER, heard = lanes[lane], BARRIER, heard)
"""
_LANES = "LOCAL ulong lanes[GROUP_SIZE]; ulong heard;"


def pretending(device, claimed):
    """The device as "opencl:9", with the `claimed` hardware. Missing sub-groups are emulated."""
    backend = OpenClBackend("opencl:9", device, claimed)
    programs, build = backend.programs, backend.programs._build
    if claimed.lanes and "cl_intel_subgroups" not in device.extensions:
        programs._prologue += _BROADCAST
        programs._build = lambda launches: build([_with_lanes(launch) for launch in launches])
    return backend


def _with_lanes(launch):
    source = launch.source.replace("__attribute__((intel_reqd_sub_group_size(GROUP_SIZE)))", "")
    return launch._replace(source=source.replace(" index_t;\n", f" index_t; {_LANES}\n", 1))


# Whether a net trains, and in which precision.
USES = {
    "infer": (False, "float32"),
    "train": (True, "float32"),
    "infer-fp16": (False, "fp16"),
    "infer-int8": (False, "int8"),
}


def uses(profile, asked):
    """Those in precisions that the GPU has."""
    return [use for use in asked if profile.hardware.int8_engine or USES[use][1] != "int8"]


class Planner(OpenClBackend):
    """Compiles for a profile, and counts memory, but builds, moves and runs nothing."""

    def __init__(self, profile):
        super().__init__("opencl:9", backends.select("opencl:0").device, profile.hardware)
        self.steps, self.peak_bytes = [], 0
        self.programs.announce = lambda launches: None

    def compiler(self, options):
        return _PlanningCompiler(self, options)

    def allocate(self, size):
        with mock.patch.object(cl, "Buffer", lambda *_: None):
            memory = super().allocate(size)
        self.peak_bytes = max(self.peak_bytes, self._allocator.used)
        return memory

    def upload(self, target, source):
        pass

    def download(self, source, target):
        target[...] = 0

    def copy(self, source, target):
        pass

    def _check_alarms(self):
        pass


class _PlanningCompiler(OpenClCompiler):
    def link(self, steps, lowered):
        self.backend.steps += lowered
        return mock.Mock(OpenClExecutable)


def plan(profile, name, use, batch=None):
    """A planner that has been through one pass of a benchmark net."""
    planner, (train, precision) = Planner(profile), USES[use]
    definition = text_format.Parse(nets.definition(name, train, batch), pb.NetParameter())
    ranges = {layer.name: (0.0, 1.0) for layer in definition.layer} if precision == "int8" else {}
    for layer in definition.layer:
        for settings in ("convolution_param", "inner_product_param"):
            if layer.HasField(settings):
                getattr(layer, settings).ClearField("weight_filler")
    how = {"device": planner.name, "options": Options(precision, calibration=ranges)}
    with (
        mock.patch.object(backends, "select", lambda name=None: planner),
        mock.patch.object(Net, "raise_faults"),
    ):
        if train:
            settings = pb.SolverParameter(net_param=definition, lr_policy="fixed", **_SGD)
            Solver(settings, exposes_blobs=False, **how).step(1)
        else:
            Net(definition, pb.TEST, exposes_blobs=False, **how).forward()
    return planner
