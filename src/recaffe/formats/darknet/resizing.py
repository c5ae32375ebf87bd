"""The sections that change the size of one input."""

from recaffe.formats.darknet.builder import Blob, Builder, strides_of
from recaffe.formats.darknet.learned import blurred
from recaffe.formats.darknet.sections import Section


def maxpool(net: Builder, section: Section, x: Blob) -> Blob:
    section.refuse("maxpool_zero_nonmax")
    if section.integer("maxpool_depth", 0):
        return _across_channels(net, section, x)
    strides = [1, 1] if section.integer("antialiasing", 0) else strides_of(section)
    return blurred(net, section, _pooled(net, section, x, strides, {}))


def local_avgpool(net: Builder, section: Section, x: Blob) -> Blob:
    method = {"pool": "AVE", "avg_include_pad": False}
    return _pooled(net, section, x, strides_of(section), method)


def _pooled(
    net: Builder, section: Section, x: Blob, strides: list[int], method: dict[str, object]
) -> Blob:
    """Add a section's Pooling layers.

    `padding` is the total of both sides, of which an odd one goes after the image.
    """
    name, size = net.name("pool"), section.integer("size", section.integer("stride", 1, 1), 1)
    padding = section.integer("padding", size - 1)
    if padding > 2 * size - 2:
        raise section.error("some windows would see nothing but padding", "padding")

    def pool(name: str, x: str, size: int, stride: list[int], pad: int, mode: str) -> str:
        settings = {"kernel_size": [size], "stride": stride, "pad": [pad], "round_mode": mode}
        return net.add(name, "Pooling", [x], pooling_param=settings | method)

    if padding % 2 == 0 or strides == [2, 2]:
        y = pool(name, x.name, size, strides, padding // 2, "CEIL" if padding % 2 else "FLOOR")
    else:
        # Every window with one more of padding before, less the first row and column of them.
        y = pool(f"{name}/padded", x.name, size, [1], padding // 2 + 1, "FLOOR")
        is_dense = strides == [1, 1]
        dense = name if is_dense else f"{name}/dense"
        if padding == size - 1:
            y = net.add(dense, "Crop", [y, x.name], crop_param={"offset": [1]})
        else:
            like = pool(f"{name}/like", y, 2, [1], 0, "FLOOR")
            y = net.add(dense, "Crop", [y, like], crop_param={"offset": [1]})
        y = y if is_dense else pool(name, y, 1, strides, 0, "FLOOR")
    return net.windows(section, x, padding - size, strides).named(y)


def _across_channels(net: Builder, section: Section, x: Blob) -> Blob:
    name, count = net.name("pool"), section.integer("out_channels", 1, 1)
    if x.channels % count or count == x.channels:
        raise section.error(f"it must be a part of the {x.channels} channels", "out_channels")
    parts = net.split(f"{name}/parts", x.name, 1, range(count, x.channels, count))
    net.add(name, "Eltwise", parts, eltwise_param={"operation": "MAX"})
    return x._replace(name=name, channels=count)


def avgpool(net: Builder, section: Section, x: Blob) -> Blob:
    settings = {"pool": "AVE", "global_pooling": True}
    name = net.add(net.name("avgpool"), "Pooling", [x.name], pooling_param=settings)
    return Blob(name, x.channels, 1, 1)


def crop(net: Builder, section: Section, x: Blob) -> Blob:
    """[crop]: the centre, with values moved from (0, 1) to (-1, 1) unless `noadjust`."""
    name = net.name("crop")
    for axis, key, own in ((2, "crop_height", f"{name}/rows"), (3, "crop_width", name)):
        whole, kept = x.size[axis - 2], section.integer(key, 1, 1)
        if kept > whole:
            raise section.error(f"{key}={kept} is more than the {whole} that its input has", key)
        x = net.part(own, x, axis, (whole - kept) // 2, kept)
    if section.integer("noadjust", 0):
        return x
    net.lead += 1
    settings = {"scale": 2, "shift": -1}
    return x.named(net.add(net.name("adjust_crop"), "Power", [x.name], power_param=settings))


def upsample(net: Builder, section: Section, x: Blob) -> Blob:
    name, y, stride = net.name("upsample"), x.name, section.integer("stride", 2, 1)
    if (factor := section.number("scale", 1)) != 1:
        y = net.add(f"{name}/scaled", "Power", [y], power_param={"scale": factor})
    net.add(name, "Upsample", [y], upsample_param={"scale": stride})
    return Blob(name, x.channels, x.height * stride, x.width * stride)


def reorg(net: Builder, section: Section, x: Blob) -> Blob:
    section.refuse("flatten", "extra")
    stride, reverse = section.integer("stride", 1, 1), bool(section.integer("reverse", 0))
    settings = {"stride": stride, "reverse": reverse}
    name = net.add(net.name("reorg"), "Reorg", [x.name], reorg_param=settings)
    if reverse:
        return Blob(name, x.channels // stride**2, x.height * stride, x.width * stride)
    return Blob(name, x.channels * stride**2, x.height // stride, x.width // stride)


def reorg3d(net: Builder, section: Section, x: Blob) -> Blob:
    """The usual space-to-depth, which [reorg] is not."""
    section.refuse("reverse")
    name, stride = net.name("reorg3d"), section.integer("stride", 1, 1)
    y = net.reshape(f"{name}/columns", x.name, [-1, stride], axis=3, num_axes=1)
    y = net.reshape(f"{name}/rows", y, [-1, stride], axis=2, num_axes=1)
    y = net.add(f"{name}/blocks", "Permute", [y], permute_param={"order": [0, 3, 5, 1, 2, 4]})
    net.add(name, "Flatten", [y], flatten_param={"axis": 1, "end_axis": 3})
    return Blob(name, x.channels * stride**2, x.height // stride, x.width // stride)
