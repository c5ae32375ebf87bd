"""The whole of YOLOv3's post-processing as one native routine.

A record is six 4-byte values: left, top, right, bottom, score, and the class as an integer. The
scratch memory holds a word for the outcome, `capacity` records for results, and as many again
for candidates. The outcome is the number of results, or minus the capacity that is needed.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from recaffe.backends.cpu.kernels.scalars import evaluate
from recaffe.codegen.builder import Builder, Value, Variable
from recaffe.graph.scalar import Expression, Instruction

RECORD_BYTES = 24
_RECORD = "<6 x i32>"

SETTINGS = np.dtype(
    [
        ("classes", "i8"),
        ("confidence", "f4"),
        ("nms", "f4"),
        # From fractions of the net's input to the image's pixels, for x and for y.
        ("gain", "f4", 2),
        ("shift", "f4", 2),
        ("limit", "f4", 2),
    ]
)
# One anchor of one head. Steps are in bytes. These follow the settings in memory.
PLANE = np.dtype(
    [
        ("offset", "i8"),
        ("rows", "i8"),
        ("columns", "i8"),
        ("row_step", "i8"),
        ("column_step", "i8"),
        ("value_step", "i8"),
        # No stored value below this can give a score above the confidence.
        ("least", "f4"),
        ("scale", "f4"),
        ("zero_point", "f4"),
        ("scale_xy", "f4"),
        ("anchor", "f4", 2),
    ]
)


def _fields(k: Builder, layout: np.dtype[Any], address: Value) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for name, (kind, offset, *_) in (layout.fields or {}).items():
        if kind.shape:
            fields[name] = [k.load("float", address, offset + 4 * axis) for axis in (0, 1)]
        else:
            fields[name] = k.load("float" if kind == np.float32 else "i64", address, offset)
    return fields


def _apply(name: str, x: Value) -> Value:
    expression = Expression((Instruction("load"), Instruction(name, (0,))), (1,))
    (lanes,) = evaluate(x.k, expression, [x.k.splat(x)], [])
    return x.k.emit("float", f"extractelement {lanes}, i32 0")


def decode(k: Builder, *arguments: Any) -> None:
    plan, scratch, capacity, *heads, anchors, dtype = arguments
    settings = _fields(k, SETTINGS, plan)
    results = scratch + RECORD_BYTES
    found = results + capacity * RECORD_BYTES
    addresses = k.stack(8 * len(heads))
    for index, head in enumerate(heads):
        k.set_word(addresses, index, head)
    count = Variable(k.integer(0))
    with k.loop(0, len(heads) * anchors) as number:
        plane = _fields(k, PLANE, plan + SETTINGS.itemsize + number * PLANE.itemsize)
        start = k.word(addresses, number // anchors) + plane["offset"]
        _scan(k, settings, plane, start, dtype, found, count, capacity)
    for fits in k.either(count.get() <= capacity):
        outcome = _suppress(k, settings, found, count, results) if fits else -count.get()
        k.set_word(scratch, 0, outcome)


def _scan(
    k: Builder,
    settings: dict[str, Any],
    plane: dict[str, Any],
    start: Value,
    dtype: str,
    found: Value,
    count: Variable,
    capacity: Value,
) -> None:
    is_float = dtype == "float32"
    least = plane["least"] if is_float else plane["least"].cast("fptosi", "i32")

    def stored(cell: Value, index: Any) -> Value:
        value = k.load("float" if is_float else "i8", cell, plane["value_step"] * index)
        return value if is_float else value.cast("sext" if dtype == "int8" else "zext", "i32")

    def real(value: Value) -> Value:
        number = value if is_float else value.cast("sitofp", "float")
        return (number - plane["zero_point"]) * plane["scale"]  # type: ignore[no-any-return]

    with k.loop(0, plane["rows"]) as row, k.loop(0, plane["columns"]) as column:
        cell = start + row * plane["row_step"] + column * plane["column_step"]
        with k.when(stored(cell, 4) >= least):
            objectness = _apply("sigmoid", real(stored(cell, 4)))
            sides = {}
            for axis, (place, size) in enumerate([(column, "columns"), (row, "rows")]):
                inside = (_apply("sigmoid", real(stored(cell, axis))) - 0.5) * plane["scale_xy"]
                centre = place.cast("sitofp", "float") + (inside + 0.5)
                centre = centre / plane[size].cast("sitofp", "float")
                half = _apply("exp", real(stored(cell, 2 + axis))) * plane["anchor"][axis] * 0.5
                sides[axis], sides[2 + axis] = centre - half, centre + half
            with k.loop(0, settings["classes"]) as label, k.when(stored(cell, label + 5) >= least):
                score = objectness * _apply("sigmoid", real(stored(cell, label + 5)))
                with k.when(score > settings["confidence"]):
                    with k.when(count.get() < capacity):
                        record = sides | {4: score, 5: label.cast("trunc", "i32")}
                        for index, value in record.items():
                            k.store(value, found + count.get() * RECORD_BYTES, 4 * index)
                    count.add(1)


def _box(k: Builder, record: Value) -> list[Value]:
    return [k.load("float", record, 4 * index) for index in range(4)]


def _overlap(k: Builder, a: list[Value], b: list[Value]) -> Value:
    width, height = (k.max(k.min(a[i + 2], b[i + 2]) - k.max(a[i], b[i]), 0) for i in (0, 1))
    first, second = ((box[2] - box[0]) * (box[3] - box[1]) for box in (a, b))
    return width * height / (first + second - width * height)


def _suppress(
    k: Builder, settings: dict[str, Any], found: Value, count: Variable, results: Value
) -> Value:
    """Write non-maximum suppression, without sorting.

    Each round takes the best, the earliest of equals, and closes the gaps of what it beats.
    """
    kept, more = Variable(k.integer(0)), Variable(count.get() > 0)
    with k.when(more.get()), k.repeat_while(more):
        end = found + count.get() * RECORD_BYTES
        best, highest = Variable(found), Variable(k.load("float", found, 16))
        with k.loop(found, end, RECORD_BYTES) as record:
            score = k.load("float", record, 16)
            best.set(k.select(score > highest.get(), record, best.get()))
            highest.set(k.max(highest.get(), score))
        box, label = _box(k, best.get()), k.load("i32", best.get(), 20)
        result = results + kept.get() * RECORD_BYTES
        k.store(k.load(_RECORD, best.get()), result)
        for index, side in enumerate(box):
            gain, shift, limit = (settings[name][index % 2] for name in ("gain", "shift", "limit"))
            k.store(k.min(k.max(side * gain + shift, 0), limit), result, 4 * index)
        kept.add(1)

        count.set(0)
        with k.loop(found, end, RECORD_BYTES) as record:
            beaten = Variable(record.equals(best.get()))
            with k.when(k.load("i32", record, 20).equals(label)):
                beaten.set(beaten.get() | (_overlap(k, box, _box(k, record)) > settings["nms"]))
            k.store(k.load(_RECORD, record), found + count.get() * RECORD_BYTES)
            count.add(k.select(beaten.get(), 0, 1))
        more.set(count.get() > 0)
    return kept.get()
