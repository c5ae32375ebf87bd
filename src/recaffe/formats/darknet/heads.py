"""The sections that end a net: with classes, or with boxes."""

from recaffe.formats.darknet.builder import Blob, Builder
from recaffe.formats.darknet.model import DarknetOutput
from recaffe.formats.darknet.sections import Section
from recaffe.formats.darknet.yolo_head import YoloHead


def softmax(net: Builder, section: Section, x: Blob) -> Blob:
    """[softmax].

    Darknet's is over all of an image's values, in `groups` runs. OpenCV's is over channels.
    """
    section.refuse("tree", "spatial")
    name, y, groups = net.name("softmax"), x.name, section.integer("groups", 1, 1)
    if x.values % groups:
        raise section.error(f"groups={groups} must divide the {x.values} values", "groups")
    if (temperature := section.number("temperature", 1)) <= 0:
        raise section.error("temperature must be above 0", "temperature")
    if temperature != 1:
        y = net.add(f"{name}/tempered", "Power", [y], power_param={"scale": 1 / temperature})
    if groups == 1 and (x.size == (1, 1) or net.as_opencv):
        return x.named(net.add(name, "Softmax", [y]))
    y = net.reshape(f"{name}/groups", y, [0, groups, -1])
    y = net.add(f"{name}/shares", "Softmax", [y], softmax_param={"axis": 2})
    return x.named(net.reshape(name, y, [0, -1] if x.is_flat else [0, x.channels, *x.size]))


def yolo(net: Builder, section: Section, x: Blob) -> Blob:
    """[yolo], YOLOv2's [region] and [Gaussian_yolo]."""
    section.refuse("tree", "map", "background")
    section.choice("yolo_point", "center")
    section.choice("classfix", "0", "1", "2")
    is_region, count = section.kind == "region", section.integer("num", 1, 1)
    section.choice("coords", "4")
    sides, mask = section.numbers("anchors"), section.integers("mask") or range(count)
    if len(sides) < 2 * count:
        message = f"num={count} needs {2 * count} numbers in anchors, not {len(sides)}"
        raise section.error(message, "anchors")
    if not all(0 <= number < count for number in mask):
        raise section.error(f"with num={count}, a mask is from 0 to {count - 1}", "mask")
    head = YoloHead(
        tuple((sides[2 * number], sides[2 * number + 1]) for number in mask),
        section.integer("classes", 20, 1),
        in_cells=is_region,
        softmax=is_region and bool(section.integer("softmax", 0)),
        scale_xy=1 if is_region else section.number("scale_x_y", 1),
        activated=section.kind == "yolo" and bool(section.integer("new_coords", 0)),
        gaussian=section.kind == "Gaussian_yolo",
    )
    if head.channels != x.channels:
        fix = "Change classes here, or filters in the layer before"
        raise section.error(f"{head.mismatch(x.channels)}. {fix}", "classes")
    blob = net.add(net.name("permute"), "Permute", [x.name], permute_param={"order": [0, 2, 3, 1]})
    name = "detection_out" if is_region else net.name("yolo")
    net.model.outputs.append(DarknetOutput(name, blob, head, section))
    return x._replace(is_spent=True)


def detection(net: Builder, section: Section, x: Blob) -> Blob:
    """[detection]: YOLOv1's vector of classes, objectness and boxes, rearranged as a later head."""
    section.choice("coords", "4")
    if not section.integer("sqrt", 0):
        raise section.error("it needs sqrt=1", "sqrt")
    side, count = section.integer("side", 7, 1), section.integer("num", 1, 1)
    classes, cells = section.integer("classes", 1, 1), side * side
    if (needed := cells * (classes + 5 * count)) != x.values:
        formula = f"side * side * (classes + 5 * num) = {needed}"
        raise section.error(f"it needs {formula} values, but has {x.values}", "classes")
    name = net.name("cells")
    y = net.add(f"{name}/vector", "Flatten", [x.name])
    ends = [cells * classes, cells * (classes + count)]
    parts = net.split(f"{name}/parts", y, 1, ends)
    scores, objectness, boxes = (
        net.reshape(f"{part}/grid", part, [0, side, side, each, -1])
        for part, each in zip(parts, (1, count, count), strict=True)
    )
    if section.integer("softmax", 0):
        scores = net.add(f"{name}/shares", "Softmax", [scores], softmax_param={"axis": 4})
    scores = net.add(f"{name}/scores", "Tile", [scores], tile_param={"axis": 3, "tiles": count})
    y = net.add(f"{name}/joined", "Concat", [boxes, objectness, scores], concat_param={"axis": 4})
    blob = net.add(name, "Flatten", [y], flatten_param={"axis": 3})
    # A side is its value squared, which with this anchor is anchor * (2 * value)^2.
    head = YoloHead(((side / 4, side / 4),) * count, classes, in_cells=True, activated=True)
    net.model.outputs.append(DarknetOutput("detection_out", blob, head, section))
    return x._replace(is_spent=True)
