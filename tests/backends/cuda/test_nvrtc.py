"""The generated source compiles for real GPUs. None is needed."""

import pytest

from recaffe.backends.base import Options
from recaffe.backends.cuda.launch import Call
from recaffe.backends.gpu.dialect import CUDA
from recaffe.errors import DeviceError
from recaffe.graph import functions as fn
from recaffe.graph.tensor import Function, Graph
from recaffe.solver.solver import Solver
from tests.backends.cuda.emulator import Emulator
from tests.backends.test_ops import window_of
from tests.support import pycaffe as p
from tests.support import training as t


@pytest.fixture
def nvrtc(require, monkeypatch, workdir):
    monkeypatch.setenv("RECAFFE_CACHE", str(workdir / "cache"))
    try:
        from recaffe.backends.cuda import nvrtc

        nvrtc.version()
    except (ImportError, DeviceError):
        require(False, "CuPy and NVRTC are not installed")
    return nvrtc


class Collector(Emulator):
    """Notes the kernels and runs none."""

    def load(self, launches):
        self.launches |= {x.name: x for x in launches if not isinstance(x, Call)}

    def start(self, launches, address):
        pass


@pytest.mark.parametrize(
    ("precision", "capability"), [("float32", 75), ("fp16", 90), ("bf16", 120)]
)
def test_a_training_step_compiles(nvrtc, install, precision, capability):
    runtime = install(Collector(None)).runtime
    t.write_net(
        p.given("data", 4, 3, 60, 60),
        p.given("label", 4).replace('name: "input"', 'name: "labels"'),
        convolution("blocks", "data", "kernel_size: 7 stride: 4"),
        p.pool("pool", "blocks", "pool: MAX kernel_size: 3"),
        convolution("square", "pool", "kernel_size: 3"),
        p.in_place("BatchNorm", "norm", "square"),
        convolution("depthwise", "square", "kernel_size: 3 stride: 2 group: 16"),
        convolution("strided", "depthwise", "kernel_size: 1 stride: 2"),
        p.in_place("Dropout", "drop", "strided"),
        p.fc("out", "strided"),
        t.scores("out"),
    )
    solver = Solver(
        t.write_solver(), device="cuda:0", options=Options(precision), exposes_blobs=False
    )
    solver.net.runner.forward_backward(solver.optimizer)
    labels = {launch.label for launch in runtime.launches.values()}
    assert {"unfold", "fold", "depthwise", "sum", "random", "MaxPoolGradient"} <= labels
    assert ("from_tiles" in labels) == (precision == "float32")
    code = nvrtc.machine_code(CUDA.program(runtime.launches.values()), capability)
    assert code.startswith(b"\x7fELF")
    assert all(name.encode() in code for name in runtime.launches)


def convolution(name, bottom, settings):
    settings = f'num_output: 16 {settings} weight_filler {{ type: "msra" }}'
    return p.layer("Convolution", name, bottom, None, f"convolution_param {{ {settings} }}")


def test_an_error_comes_with_the_compilers_log(nvrtc):
    with pytest.raises(DeviceError, match="nonsense"):
        nvrtc.machine_code("__global__ void f() { nonsense; }", 90)


def test_code_is_compiled_once(nvrtc, monkeypatch):
    first = nvrtc.machine_code("__global__ void f() {}", 90)
    assert nvrtc.machine_code("__global__ void f() {}", 80) != first
    monkeypatch.delattr(nvrtc, "_compile")
    assert nvrtc.machine_code("__global__ void f() {}", 90) == first


@pytest.mark.parametrize(
    ("precision", "capability"),
    [("float32", 90), ("fp16", 90), ("bf16", 90), *[("int8", c) for c in (80, 86, 90, 120)]],
)
def test_the_tensor_core_kernel_compiles(nvrtc, install, precision, capability):
    runtime = Collector(None)
    runtime.capability = capability
    backend, graph = install(runtime), Graph()
    types = {"int8": ("uint8", "int8")}.get(precision, ("float32", "float32"))
    x, w = graph.input((8, 32, 56, 56), types[0]), graph.input((32, 32, 3, 3), types[1])
    y = fn.convolution(x, w, window_of(2, 3, 2, 1), 1, (28, 28))
    inputs = [x, w, scale := graph.input((32, 1, 1))]
    function = Function(inputs, graph.nodes, [fn.relu(y * scale)], [], frozenset([w]))
    views = [backend.empty(value.shape, value.dtype) for value in inputs]
    backend.compiler(Options(precision)).compile(function, views)
    (product,) = [launch for launch in runtime.launches.values() if launch.definitions]
    assert product.name.encode() in nvrtc.machine_code(CUDA.program([product]), capability)
