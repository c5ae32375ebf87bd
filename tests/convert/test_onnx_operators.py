"""Each kind of node must give ONNX Runtime's numbers: imported, and rewritten for real Caffe."""

import numpy as np
import pytest

from recaffe.convert.bvlc import for_bvlc
from recaffe.formats.onnx.source import input_shapes
from recaffe.formats.onnx.walk import convert
from tests.convert.graphs import graph, noise
from tests.convert.imports import outputs_here, outputs_in_caffe
from tests.convert.runtimes import onnx_runtime
from tests.support.numbers import assert_close

ERF = "a = Div(x, root); b = Erf(a); c = Add(b, one);"
GELU = {"root": 2**0.5, "one": 1.0, "half": 0.5}
REGROUP = "a = Reshape(x, parts); b = Transpose<perm={}>(a); y = Reshape(b, whole)"

# The model, the layers that it becomes, and those for Caffe 1.0 where they matter.
CASES = {
    "a residual block": (
        graph(
            "a = Conv<pads=[1,1,1,1]>(x, w); b = BatchNormalization(a, s, t, s, v); c = Add(b, x);"
            "d = Relu(c); e = ReduceMean(d, axes); f = Flatten(e); y = Gemm<transB=1>(f, m, t)",
            w=(4, 4, 3, 3),
            s=(4,),
            t=(4,),
            v=[1.0, 2, 3, 4],
            m=(4, 4),
            axes=[-1, -2],
        ),
        "Convolution BatchNorm Scale Eltwise ReLU Pooling InnerProduct",
    ),
    "silu": (graph("a = Sigmoid(x); y = Mul(x, a)"), "Swish", "Sigmoid Eltwise"),
    "mish": (graph("a = Softplus(x); b = Tanh(a); y = Mul(b, x)"), "Mish"),
    "hard-swish": (graph("a = HardSigmoid<alpha=0.16666667>(x); y = Mul(x, a)"), "HardSwish"),
    "relu6": (graph("y = Clip<min=0.0, max=6.0>(x)", opset=9), "ReLU6", "ReLU Power ReLU Eltwise"),
    "clip": (graph("y = Clip(x, low, high)", low=-1.5, high=0.5), "Clip"),
    "gelu": (graph(f"{ERF} d = Mul(x, c); y = Mul(d, half)", **GELU), "GELU", None),
    "gelu, halved first": (graph(f"{ERF} d = Mul(x, half); y = Mul(d, c)", **GELU), "GELU", None),
    "not quite gelu": (
        graph(f"{ERF} y = Mul(x, c)", root=1.5, one=1.0),
        "Power Erf Power Eltwise",
        None,
    ),
    "a gate for each channel": (
        graph("a = GlobalAveragePool(x); y = Mul(a, x)"),
        "Pooling Flatten Scale",
    ),
    "a gate for each pixel": (
        graph("a = ReduceMean(x, axes); y = Sub(a, x)", axes=[1]),
        "Convolution Power Tile Eltwise",
    ),
    "features last": (
        graph(
            "a = Transpose<perm=[0,2,3,1]>(x); b = LayerNormalization(a, s, t); c = MatMul(b, m);"
            "d = Add(t, c); y = Transpose<perm=[0,3,1,2]>(d)",
            s=(4,),
            t=(4,),
            m=(4, 4),
        ),
        "Permute LayerNorm Scale InnerProduct Permute",
    ),
    "attention": (
        graph("a = Transpose<perm=[0,1,3,2]>(x); b = MatMul(x, a); y = Softmax(b)"),
        "Permute MatMul Softmax",
        None,
    ),
    "shape arithmetic": (
        graph(
            "s = Shape(x); n = Gather(s, zero); m = Unsqueeze<axes=[0]>(n);"
            "t = Concat<axis=0>(m, rest); y = Reshape(x, t)",
            opset=11,
            zero=0,
            rest=[2, -1, 3],
        ),
        "Reshape",
    ),
    "a constant branch": (
        graph(
            "y = If<then_branch = a () => (float[] p) { p = Tanh(x) },"
            "else_branch = b () => (float[] q) { q = Cos(x) }>(c)",
            c=True,
        ),
        "TanH",
    ),
    "both halves": (
        graph(
            "a = Slice(x, zero, two, one); b = Slice(x, two, end, one); y = Max(a, b)",
            zero=[0],
            one=[1],
            two=[2],
            end=[2**63 - 1],
        ),
        "Slice Eltwise",
    ),
    "reordered channels": (graph("y = Gather<axis=1>(x, i)", i=[2, 1, -4]), "Convolution"),
    "channel shuffle": (
        graph(
            REGROUP.format([0, 2, 1, 3, 4]),
            ("N", 6, 2, 3),
            parts=[0, 2, 3, 2, 3],
            whole=[0, 6, 2, 3],
        ),
        "ShuffleChannel",
        "Convolution",
    ),
    "pixel shuffle": (
        graph(REGROUP.format([0, 1, 4, 2, 5, 3]), parts=[-1, 1, 2, 2, 6, 7], whole=[-1, 1, 12, 14]),
        "PixelShuffle",
        "Deconvolution",
    ),
    "depth to space": (
        graph("y = DepthToSpace<blocksize=2>(x)", ("N", 8, 2, 3)),
        "Reorg",
        "Deconvolution",
    ),
    "space to depth": (
        graph("y = SpaceToDepth<blocksize=2>(x)", ("N", 3, 4, 6)),
        "Reshape Permute Reshape",
        "Convolution",
    ),
    "nearest": (
        graph('y = Resize<mode="nearest">(x, , s)', s=[1.0, 1, 2, 3]),
        "Upsample",
        "Deconvolution",
    ),
    "bilinear": (
        graph('y = Resize<mode="linear">(x, , s)', s=[1.0, 1, 2, 3]),
        "Interpolate",
        "Deconvolution Scale",
    ),
    "pooling that rounds down": (
        graph("y = MaxPool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1]>(x)"),
        "Pooling",
        "Pooling Convolution",
    ),
    "padding before a convolution": (
        graph("a = Pad(x, p); y = Conv(a, w)", p=[0, 0, 1, 2, 0, 0, 1, 2], w=(2, 4, 3, 3)),
        "Convolution",
    ),
    "an output that is also read": (
        graph("y = Tanh(x); z = Relu(y); w = Identity(z)", outputs="y z w"),
        "TanH ReLU Split Split Split",
    ),
}


def types(draft):
    return " ".join(step.definition.type for step in draft.steps[1:])


@pytest.fixture
def agrees(oracle, tmp_path):
    """Runs three images, whatever the batch was. Gives the draft, and the one for Caffe."""

    def agrees(model, in_caffe=True):
        shapes = input_shapes(model, "net")
        inputs = {"x": noise(3, *shapes["x"][1:])}
        expected = onnx_runtime(model)(inputs)
        draft, rewritten = convert(model, "net", shapes).draft, None
        results = [outputs_here(draft, inputs)]
        if in_caffe:
            rewritten = for_bvlc(draft, (), "net")
            results.append(outputs_in_caffe(oracle, rewritten, inputs, tmp_path))
        for outputs in results:
            for actual, wanted in zip(outputs, expected, strict=True):
                assert_close(actual, wanted, 1e-5)
        return draft, rewritten

    return agrees


@pytest.mark.parametrize("name", CASES)
def test_a_graph_becomes_the_layers_that_one_would_write(agrees, name):
    model, layers, *for_caffe = CASES[name]
    draft, rewritten = agrees(model, in_caffe=for_caffe != [None])
    assert types(draft) == layers
    if rewritten and for_caffe:
        assert [types(rewritten)] == for_caffe


def sliding(random):
    rank = int(random.choice([1, 2, 2, 3]))
    kernel, stride = random.integers(1, 5, rank), random.integers(1, 4, rank)
    pads = random.integers(0, np.tile(kernel, 2))
    pads = np.tile(pads[:rank], 2) * random.integers(2) if random.random() < 0.5 else pads
    shape = ("N", 2, *(kernel + random.integers(3, 7, rank)))
    settings = f"kernel_shape={kernel.tolist()}, strides={stride.tolist()}, pads={pads.tolist()}"
    return shape, kernel.tolist(), stride, settings


def convolution(random):
    shape, kernel, _, settings = sliding(random)
    return graph(f"y = Conv<{settings}, group=2>(x, w, b)", shape, w=(4, 1, *kernel), b=(4,))


def deconvolution(random):
    shape, kernel, stride, settings = sliding(random)
    settings += f", output_padding={random.integers(stride).tolist()}"
    return graph(f"y = ConvTranspose<{settings}>(x, w, b)", shape, w=(2, 3, *kernel), b=(3,))


def max_pooling(random):
    shape, _, _, settings = sliding(random)
    return graph(f"y = MaxPool<{settings}, ceil_mode={random.integers(2)}>(x)", shape, opset=22)


def average_pooling(random):
    shape, _, _, settings = sliding(random)
    settings += f", ceil_mode={random.integers(2)}, count_include_pad={random.integers(2)}"
    return graph(f"y = AveragePool<{settings}>(x)", shape, opset=22)


def resizing(random):
    mode = random.choice(["nearest", "linear", "cubic"])
    coordinates = random.choice(["half_pixel", "asymmetric", "align_corners"])
    rounding = random.choice(["floor", "ceil", "round_prefer_floor", "round_prefer_ceil"])
    settings = f'mode="{mode}", coordinate_transformation_mode="{coordinates}", axes=[2,3]'
    size = random.integers(1, 8, 2)
    wanted = size * random.integers(1, 5, 2) if random.random() < 0.5 else random.integers(1, 12, 2)
    node = f'y = Resize<{settings}, nearest_mode="{rounding}">(x, , , s)'
    return graph(node, ("N", 2, *size), s=wanted)


def padding(random):
    mode = random.choice(["constant", "edge", "reflect", "wrap"])
    margins = random.integers(-(mode == "constant"), 3, (2, 4)) * [0, 1, 1, 1]
    return graph(f'y = Pad<mode="{mode}">(x, p, v)', opset=19, p=margins.ravel(), v=0.5)


def transposition(random):
    order = [0, *(1 + random.permutation(4)).tolist()]
    return graph(f"y = Transpose<perm={order}>(x)", ("N", *random.integers(1, 5, 4)))


def broadcasting(random):
    kind, other = random.choice(["Add", "Sub", "Mul", "Max", "Min"]), random.choice(["a", "c"])
    axes = random.permutation([1, 2, 3])[: random.integers(1, 4)]
    sizes = np.where(random.random(3) < 0.5, 1, [4, 6, 7])[random.integers(3) :]
    operands = ", ".join(random.permutation(["x", other]))
    reduction = random.choice(["Max", "Mean", "Sum", "L2"])
    nodes = f"a = Reduce{reduction}(x, axes); y = {kind}({operands})"
    return graph(nodes, axes=axes, c=tuple(sizes))


def slicing(random):
    step = int(random.choice([1, 2, 3, -1, -2]))
    ends = [int(random.integers(2)), int(random.choice([-1, 3, 99]))][:: np.sign(step)]
    axis = int(random.integers(1, 4))
    # Reversing an axis moves the batch's, which then has only one size in real Caffe.
    return graph(
        "y = Slice(x, a, b, i, s)", (3, 4, 6, 7), a=ends[:1], b=ends[1:], i=[axis], s=[step]
    )


KINDS = [
    *(convolution, deconvolution, max_pooling, average_pooling, resizing),
    *(padding, transposition, broadcasting, slicing),
]


@pytest.mark.parametrize("kind", KINDS)
def test_random_settings_give_the_same_numbers(agrees, kind):
    for seed in range(12):
        model = kind(np.random.default_rng(seed))
        print(seed, *model.graph.node)
        agrees(model)
