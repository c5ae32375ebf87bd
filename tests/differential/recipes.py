"""For each layer, how to draw its settings. A recipe that cannot take its bottom adds nothing."""

import functools
import math

import numpy as np

RECIPES = []


def recipe(weight=1, ranks=range(1, 33), forced=True, large=False):
    """`forced=False` is for layers on which Caffe's force_backward aborts.

    Large nets draw only the recipes that say `large`.
    """

    def register(function):
        @functools.wraps(function)
        def guarded(net, x, shape):
            if len(shape) in ranks and (forced or not net.forced) and (large or not net.large):
                function(net, x, shape)

        RECIPES.extend([guarded] * weight)

    return register


def _any_axis(net, shape):
    axis = net.between(0, len(shape) - 1)
    return axis, net.spelt(axis, len(shape))


def _per_axis(net, field, values):
    if len(set(values)) == 1 and net.chance(0.7):
        return f"{field}: {values[0]} "
    if len(values) == 2 and field != "dilation" and net.chance(0.5):
        stem = field.removesuffix("_size")
        return f"{stem}_h: {values[0]} {stem}_w: {values[1]} "
    return f"{field}: {list(values)} "


def _window(net, space, transposed=False):
    def one_axis(n):
        while True:
            k, s = net.pick(1, 1, 2, 3, 3, 3, 4, 5), net.pick(1, 1, 1, 2, 2, 3)
            p, d = net.pick(0, 0, k // 2, k // 2, 2), net.pick(1, 1, 1, 2)
            extent = d * (k - 1) + 1
            if s * (n - 1) + extent > 2 * p if transposed else extent < n + 2 * p + s:
                return k, s, p, d

    if not space:
        return ""
    axes = [one_axis(min(space))] * len(space) if net.chance(0.6) else map(one_axis, space)
    fields = ("kernel_size", "stride", "pad", "dilation")
    return "".join(map(_per_axis, [net] * 4, fields, zip(*axes, strict=True)))


@recipe(10, range(2, 6), large=True)
def convolution(net, x, shape):
    type = net.pick("Convolution", "Convolution", "Convolution", "Deconvolution")
    axis = 1 if net.chance(0.85) else net.between(max(0, len(shape) - 4), len(shape) - 1)
    channels = shape[axis]
    group = net.pick(1, 1, channels, *(g for g in (2, 3, 4) if channels % g == 0))
    outputs = group * (net.pick(1, 1, 2) if group > 4 else net.pick(1, 2, 3, 4, 8, 16, 19))
    if net.large and group <= 4:
        outputs = group * net.pick(16, 24, 32, 50, 64)
    settings = f"axis: {net.spelt(axis, len(shape))} num_output: {outputs} group: {group} "
    if net.large and net.chance(0.6):
        settings += net.pick("kernel_size: 1 ", *["kernel_size: 3 pad: 1 "] * 3) * (
            axis + 1 < len(shape)
        )
    else:
        settings += _window(net, shape[axis + 1 :], type == "Deconvolution")
    settings += net.maybe("bias_term", "false", "true") + net.maybe("force_nd_im2col", "false")
    bottoms = [x, net.like(x)] if net.chance(0.1) else [x]
    y = net.add(type, bottoms, f"convolution_param {{ {settings} }}", tops=len(bottoms))
    # The chain that back ends fold and fuse.
    for follower in (_batch_norm, _channel_scale, _residual, _relu):
        if y in net.open and len(net.shapes[y]) > 1 and net.chance(0.35):
            y = follower(net, y)


def _batch_norm(net, x):
    settings = net.maybe("use_global_stats", "true", "false") + net.maybe("eps", 1e-3, 0.1)
    settings += net.maybe("moving_average_fraction", 0.5, 0.9)
    return net.add("BatchNorm", [x], f"batch_norm_param {{ {settings} }}", in_place=True)


def _channel_scale(net, x):
    return net.add("Scale", [x], "scale_param { bias_term: true }", in_place=True)


def _residual(net, x):
    return net.add("Eltwise", [x, net.like(x)])


def _relu(net, x):
    if net.smooth:
        return net.add("TanH", [x], in_place=True)
    settings = f"relu_param {{ {net.maybe('negative_slope', 0, 0.1, 2)} }}"
    return net.add("ReLU", [x], settings, in_place=True)


recipe(3, range(2, 6))(lambda net, x, shape: _batch_norm(net, x))
recipe(2)(lambda net, x, shape: _relu(net, x))


@recipe(1, range(3, 6))
def im2col(net, x, shape):
    settings = _window(net, shape[2:]) + net.maybe("force_nd_im2col", "true")
    if math.prod(shape) < 500:
        net.add("Im2col", [x], f"convolution_param {{ {settings} }}")


@recipe(6, [4], large=True)
def pooling(net, x, shape):
    def one_axis(n):
        kernel = net.between(1, min(n + 1, 4))
        # A larger stride could leave a window empty, for which Caffe has no number.
        return (
            kernel,
            net.between(1 + (kernel > n), kernel),
            net.pick(0, net.between(0, kernel - 1)),
        )

    method, settings = "AVE" if net.smooth else net.pick("MAX", "AVE"), "global_pooling: true"
    if net.chance(0.8):
        axes = [one_axis(min(shape[2:]))] * 2 if net.chance(0.6) else map(one_axis, shape[2:])
        fields = zip(("kernel", "stride", "pad"), zip(*axes, strict=True), strict=True)
        settings = "".join(
            f"{name.replace('kernel', 'kernel_size')}: {h} "
            if h == w
            else f"{name}_h: {h} {name}_w: {w} "
            for name, (h, w) in fields
        )
    masked = method == "MAX" and net.chance(0.15)
    settings = f"pooling_param {{ pool: {method} {settings} }}"
    y = net.add("Pooling", [x], settings, tops=1 + masked, closed=masked)
    if masked:
        net.open.append(y)


@recipe(2, [4])
def spp(net, x, shape):
    heights = [1] + [2] * (min(shape[2:]) > 1) + [3] * {1, 2, 3, 5}.isdisjoint(shape[2:])
    settings = f"pyramid_height: {net.pick(*heights)} {net.maybe('pool', 'MAX', 'AVE')}"
    net.add("SPP", [x], f"spp_param {{ {settings} }}")


@recipe(3, [4], large=True)
def lrn(net, x, shape):
    settings = net.maybe("local_size", 1, 3, 7) + net.maybe("alpha", 1e-4, 0.5)
    settings += net.maybe("beta", 0.5, 1, 0.3) + net.maybe("k", 2, 0.5)
    net.add("LRN", [x], f"lrn_param {{ {settings} {net.maybe('norm_region', 'WITHIN_CHANNEL')} }}")


@recipe(2, range(2, 5))
def mvn(net, x, shape):
    across = net.chance(0.5)
    settings = f"across_channels: {across} " + net.maybe("eps", 1e-3, 0.1)
    # Caffe divides the rounding errors of a constant sample by eps.
    few = math.prod(shape[2 - across :]) < 3
    settings += f"normalize_variance: {not few and net.chance(0.7)}"
    net.add("MVN", [net.add("Eltwise", [x, net.input(shape)])], f"mvn_param {{ {settings} }}")


@recipe(4, large=True)
def inner_product(net, x, shape):
    settings = f"axis: {_any_axis(net, shape)[1]} " if net.chance(0.4) or len(shape) < 2 else ""
    settings += f"num_output: {net.pick(1, 3, 8, 10, 33)} " + net.maybe("transpose", "true")
    settings += net.maybe("bias_term", "true", "false")
    net.add("InnerProduct", [x], f"inner_product_param {{ {settings} }}")


@recipe(4)
def scale_or_bias(net, x, shape):
    type, (axis, spelt) = net.pick("Scale", "Bias"), _any_axis(net, shape)
    count, bottoms = net.between(-1, len(shape) - axis), [x]
    if net.chance(0.3):
        bottoms.append(net.input(shape[axis:] if count < 0 else shape[axis : axis + count]))
    settings = f"axis: {spelt} num_axes: {count} "
    settings += net.maybe("bias_term", "true") if type == "Scale" else ""
    net.add(type, bottoms, f"{type.lower()}_param {{ {settings} }}", in_place=True)


@recipe(6)
def neuron(net, x, shape):
    type, settings, in_place = net.pick(
        ("Sigmoid", "", True),
        ("TanH", "", True),
        ("ELU", f"elu_param {{ {net.maybe('alpha', 0, 0.5, 2)} }}", True),
        ("ReLU", "relu_param { negative_slope: -0.3 }", False),
        ("AbsVal", "", False),
        ("BNLL", "", False),
        ("Power", f"power_param {{ power: {net.pick(0, 1, 2, 3)} scale: -0.5 shift: 0.3 }}", False),
    )
    net.add(type, [x], settings, in_place=in_place)


@recipe(3)
def neuron_of_a_bounded_value(net, x, shape):
    type = net.pick("Exp", "Log", "Power")
    settings = net.maybe("scale", 0, 0.5, 2) + f"shift: {net.pick(0.25, 1.5)} "
    if type == "Power":
        settings += net.maybe("power", -2, -1, -0.5, 0.5, 1.7)
    else:
        settings += net.maybe("base", 0.5, 2, 3)
    net.add(type, [net.add("Sigmoid", [x])], f"{type.lower()}_param {{ {settings} }}")


@recipe(2, range(2, 5))
def prelu(net, x, shape):
    net.add("PReLU", [x], f"prelu_param {{ {net.maybe('channel_shared', 'true')} }}", in_place=True)


@recipe()
def dropout(net, x, shape):
    if not net.training:
        net.add("Dropout", [x], "dropout_param { dropout_ratio: 0.3 }", in_place=True)


@recipe(3)
def eltwise(net, x, shape):
    bottoms = [x, *(net.like(x) for _ in range(net.pick(1, 1, 2)))]
    coefficients = [net.pick(1, -1, 0.5, 0) for _ in bottoms]
    settings = net.pick("", f"coeff: {coefficients}", "operation: MAX", "operation: PROD")
    net.add("Eltwise", bottoms, f"eltwise_param {{ {settings} }}")


@recipe(2, large=True)
def softmax(net, x, shape):
    net.add("Softmax", [x], f"softmax_param {{ axis: {_any_axis(net, shape)[1]} }}")


@recipe(2)
def reduction(net, x, shape):
    settings = net.maybe("operation", "ASUM", "SUMSQ", "MEAN") + net.maybe("coeff", -0.5, 0.1)
    net.add("Reduction", [x], f"reduction_param {{ axis: {_any_axis(net, shape)[1]} {settings} }}")


@recipe(3, large=True)
def concat(net, x, shape):
    axis, spelt = _any_axis(net, shape)
    bottoms = [x]
    for _ in range(net.pick(0, 1, 1, 1, 2)):
        other = (*shape[:axis], net.between(1, 9), *shape[axis + 1 :])
        bottoms.insert(net.pick(0, 1), net.like(x) if net.chance(0.5) else net.input(other))
    settings = net.pick(f"axis: {spelt}", f"concat_dim: {axis}")
    net.add("Concat", bottoms, f"concat_param {{ {settings} }}")


@recipe(3)
def slices(net, x, shape):
    axis, spelt = _any_axis(net, shape)
    size, settings = shape[axis], net.pick(f"axis: {spelt}", f"slice_dim: {axis}")
    tops = net.between(1, min(size, 4))
    if size % tops or net.chance(0.5):
        settings += f" slice_point: {sorted(net.random.sample(range(1, size), tops - 1))}"
    net.add("Slice", [x], f"slice_param {{ {settings} }}", tops=tops)


@recipe(2)
def flatten(net, x, shape):
    first, last = sorted([_any_axis(net, shape), _any_axis(net, shape)])
    # Caffe's Flatten replaces its bottom's diff, and so cuts it off from a blob that shared it.
    if x not in net.renamed:
        net.add("Flatten", [x], f"flatten_param {{ axis: {first[1]} end_axis: {last[1]} }}")


@recipe(3, range(1, 6))
def reshape(net, x, shape):
    start = net.between(0, len(shape) - 1)
    stop = net.between(start, len(shape))
    count = math.prod(shape[start:stop])
    factor = net.pick(*(n for n in range(1, count + 1) if count % n == 0))
    sizes = net.pick(
        [factor, count // factor], [-1, factor], [-1], [0, -1] if stop > start else [1]
    )
    axis = net.pick(start, start - len(shape) - 1)
    taken = -1 if stop == len(shape) and net.chance(0.5) else stop - start
    settings = f"shape {{ dim: {sizes} }} axis: {axis} num_axes: {taken}"
    net.add("Reshape", [x], f"reshape_param {{ {settings} }}")


@recipe()
def tile(net, x, shape):
    settings = f"axis: {_any_axis(net, shape)[1]} tiles: {net.between(1, 3)}"
    net.add("Tile", [x], f"tile_param {{ {settings} }}")


@recipe(2)
def crop(net, x, shape):
    axis, spelt = _any_axis(net, shape)
    sizes = [net.between(1, n) for n in shape]
    room = [n - size for n, size in zip(shape[axis:], sizes[axis:], strict=True)]
    offsets = net.pick([], [net.between(0, min(room))], [net.between(0, n) for n in room])
    net.add("Crop", [x, net.input(sizes)], f"crop_param {{ axis: {spelt} offset: {offsets} }}")


@recipe()
def plumbing(net, x, shape):
    if net.chance(0.5):
        net.add("Split", [x], tops=net.between(1, 3))
    elif net.layers:
        net.add("Silence", [x], tops=0)


@recipe()
def parameter(net, x, shape):
    learned = net.add("Parameter", [], f"parameter_param {{ shape {{ dim: {list(shape)} }} }}")
    net.add("Eltwise", [x, learned], "eltwise_param { operation: PROD }")


@recipe(2, forced=False)
def batch_reindex(net, x, shape):
    net.add("BatchReindex", [x, net.integers([net.between(1, 5)], shape[0])])


@recipe(2, forced=False)
def embed(net, x, shape):
    settings = f"input_dim: 5 num_output: {shape[-1]} {net.maybe('bias_term', 'false')}"
    rows = net.add("Embed", [net.integers(shape[:-1], 5)], f"embed_param {{ {settings} }}")
    net.add("Eltwise", [x, rows])


@recipe(2, forced=False)
def filtering(net, x, shape):
    def selector(shape):
        chosen = net.numbers.choice([0, 0, 1, -2.5], shape)
        chosen.flat[net.between(0, chosen.size - 1)] = 1  # Caffe crashes if none is chosen.
        return chosen

    kept = net.add(
        "Filter", [x, net.input(net.pick(shape[:1], (shape[0], 1)), selector)], closed=True
    )
    net.add("Reduction", [kept], "reduction_param { operation: SUMSQ } loss_weight: 0.1")


@recipe(2, forced=False)
def threshold(net, x, shape):
    net.add("Threshold", [x], f"threshold_param {{ {net.maybe('threshold', 0.37)} }}", closed=True)


@recipe(3, forced=False)
def argmax(net, x, shape):
    axis, spelt = _any_axis(net, shape)
    settings, choices = net.pick(("", math.prod(shape[1:])), (f"axis: {spelt} ", shape[axis]))
    settings += f"top_k: {net.between(1, min(choices, 4))} {net.maybe('out_max_val', 'true')}"
    net.add("ArgMax", [x], f"argmax_param {{ {settings} }}", closed=True)


@recipe(3, forced=False)
def accuracy(net, x, shape):
    axis, spelt = _any_axis(net, shape)
    # Noise, because Caffe 1.0 breaks ties as master does not.
    scores = net.add("Eltwise", [x, net.input(shape)])
    labels = net.integers(shape[:axis] + shape[axis + 1 :], shape[axis])
    settings = f"axis: {spelt} top_k: {net.between(1, shape[axis])} "
    # With every label ignored, Caffe 1.0 gives NaN.
    if all(values[labels].any() for values in net.inputs):
        settings += net.maybe("ignore_label", 0)
    settings = f"accuracy_param {{ {settings} }}"
    net.add("Accuracy", [scores, labels], settings, tops=net.pick(1, 2), closed=True)


@recipe(3, range(3, 6))
def recurrent(net, x, shape):
    type, size = net.pick("LSTM", "RNN"), net.pick(1, 3, 8)
    if shape[0] > 6:
        return
    bottoms = [x, net.input(shape[:2], lambda shape: net.numbers.random(shape) < 0.7)]
    if net.chance(0.4):
        bottoms.append(net.input([shape[1], *net.pick([3], [2, 2])]))
    exposed = (1 + (type == "LSTM")) * net.chance(0.3)
    bottoms += [net.input((1, shape[1], size)) for _ in range(exposed)]
    settings = f"recurrent_param {{ num_output: {size} expose_hidden: {bool(exposed)} }}"
    y = net.add(type, bottoms, settings, tops=1 + exposed, closed=True)
    net.add("TanH", [y])  # Keeps a Flatten from following directly.


@recipe(1, range(2, 6))
def lstm_unit(net, x, shape):
    rows, size = shape[0], math.prod(shape[1:])
    cell = net.add("Reshape", [x], f"reshape_param {{ shape {{ dim: [1, {rows}, -1] }} }}")
    net.add("LSTMUnit", [cell, net.input((1, rows, 4 * size)), net.integers((1, rows), 2)], tops=2)


def _loss_settings(net, old=("normalize: true", "normalize: false")):
    modes = [f"normalization: {mode}" for mode in ("FULL", "VALID", "BATCH_SIZE", "NONE")]
    mode = net.pick("", "", *old, *modes)
    return f"loss_param {{ {mode} {net.maybe('ignore_label', 0, 1)} }} "


def _add_loss(net, type, bottoms, settings=""):
    net.add(type, bottoms, settings + net.maybe("loss_weight", 0.3, -2))


@recipe(4, range(2, 6))
def softmax_loss(net, x, shape):
    axis = net.between(1, len(shape) - 1)
    spelt, classes = net.spelt(axis, len(shape)), shape[axis]
    bottoms = [x, net.integers(shape[:axis] + shape[axis + 1 :], classes)]
    if net.chance(0.6) or classes > 40:
        settings = f"softmax_param {{ axis: {spelt} }}"
        _add_loss(net, "SoftmaxWithLoss", bottoms, _loss_settings(net) + settings)
    elif not net.forced:
        bottoms.append(net.input((classes, classes), net.numbers.random))
        settings = f"infogain_loss_param {{ axis: {spelt} }}"
        _add_loss(net, "InfogainLoss", bottoms, _loss_settings(net, old=()) + settings)


@recipe(2)
def elementwise_loss(net, x, shape):
    if len(shape) <= 4 and net.chance(0.4):
        _add_loss(net, "EuclideanLoss", [x, net.like(x)])
    else:
        targets = net.input(shape, lambda shape: net.numbers.choice([0, 1, 0.3], shape))
        _add_loss(net, "SigmoidCrossEntropyLoss", [x, targets], _loss_settings(net))


@recipe(2, range(2, 5))
def loss_by_row(net, x, shape):
    labels = net.integers(shape[:1], math.prod(shape[1:]))
    if net.chance(0.6):
        _add_loss(
            net, "HingeLoss", [x, labels], f"hinge_loss_param {{ {net.maybe('norm', 'L2')} }}"
        )
    else:
        _add_loss(net, "MultinomialLogisticLoss", [net.add("Softmax", [x]), labels])


@recipe(1, range(2, 6))
def contrastive_loss(net, x, shape):
    a = net.add("Reshape", [x], "reshape_param { shape { dim: [0, -1] } }")
    margin = np.round(net.numbers.uniform(0.5, 2) * math.sqrt(net.shapes[a][1]), 2)
    settings = f"margin: {margin} {net.maybe('legacy_version', 'true')}"
    bottoms = [a, net.like(a), net.integers(shape[:1], 2)]
    _add_loss(net, "ContrastiveLoss", bottoms, f"contrastive_loss_param {{ {settings} }}")
