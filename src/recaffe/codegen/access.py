"""Reading and writing vectors of any stored type. In registers everything is float32."""

from __future__ import annotations

from typing import Literal, NamedTuple

from recaffe.codegen.builder import Builder, Operand, Value
from recaffe.graph.tensor import ITEM_SIZES

ELEMENTS = {"float32": "float", "bfloat16": "i16", "uint8": "i8", "int8": "i8", "int32": "i32"}
_RANGES = {"uint8": (0, 255), "int8": (-128, 127)}


class Access(NamedTuple):
    """How the lanes of a vector lie in memory."""

    dtype: str = "float32"
    mode: Literal["dense", "same", "strided"] = "dense"

    @classmethod
    def of(cls, dtype: str, stride: int) -> Access:
        return cls(dtype, "dense" if stride == 1 else "strided" if stride else "same")

    @property
    def size(self) -> int:
        return ITEM_SIZES[self.dtype]

    def step(self, k: Builder, name: str) -> Operand:
        """The bytes from lane to lane. Only a strided access needs the argument of this name."""
        return k.argument(name) if self.mode == "strided" else self.size * (self.mode == "dense")


def first_lanes(k: Builder, count: Value) -> Value:
    limited = k.min(count, k.lanes).cast("trunc", "i32")
    return k.lane_numbers("i32") < k.splat(limited)


def lane_offsets(k: Builder, step: Operand) -> Value:
    return k.lane_numbers("i64") * k.splat(k.integer(step))


def read(
    k: Builder, access: Access, address: Value, step: Operand = 0, mask: Value | None = None
) -> Value:
    """Load a vector, as float32.

    Dense reads ignore the mask: every allocation has slack at its end.
    """
    element = ELEMENTS[access.dtype]
    if access.mode == "strided":
        return gather(k, access.dtype, address, lane_offsets(k, step), mask)
    if access.mode == "same":
        return to_float(k.splat(k.load(element, address)), access.dtype)
    return to_float(k.load(k.vector(element), address), access.dtype)


def gather(k: Builder, dtype: str, address: Value, offsets: Value, mask: Value | None) -> Value:
    # Scalar loads match the gather instruction on Intel and beat it elsewhere.
    if mask is not None:
        offsets = k.select(mask, offsets, 0)
    element = ELEMENTS[dtype]
    result = Value(k, k.vector(element), "poison")
    for lane in range(k.lanes):
        scalar = k.load(element, address, _lane(offsets, lane))
        result = k.emit(result.type, f"insertelement {result}, {scalar}, i32 {lane}")
    return to_float(result, dtype)


def write(
    k: Builder,
    access: Access,
    value: Value,
    address: Value,
    step: Operand = 0,
    mask: Value | None = None,
) -> None:
    write_raw(k, from_float(value, access.dtype), address, mask, access.mode == "dense", step)


def write_raw(
    k: Builder,
    value: Value,
    address: Value,
    mask: Value | None = None,
    dense: bool = True,
    step: Operand = 0,
) -> None:
    if dense and mask is None:
        k.store(value, address)
    elif dense:
        suffix = value.type.strip("<>").replace(" x ", "").replace("float", "f32")
        aligned = k.constant("i32", 1)
        assert mask is not None
        k.intrinsic(f"masked.store.v{suffix}.p0", "void", value, k.pointer(address), aligned, mask)
    else:
        offsets = lane_offsets(k, step)
        if mask is not None:
            offsets = k.select(mask, offsets, 0)
        # Lanes that are off go to the first one's place, and it is written last.
        for lane in reversed(range(k.lanes)):
            k.store(_lane(value, lane), address, _lane(offsets, lane))


def to_float(stored: Value, dtype: str) -> Value:
    if dtype == "float32":
        return stored
    if dtype == "bfloat16":
        return (stored.cast("zext", "i32") << 16).cast("bitcast", "float")
    return stored.cast("uitofp" if dtype == "uint8" else "sitofp", "float")


def from_float(value: Value, dtype: str) -> Value:
    k = value.k
    if dtype == "float32":
        return value
    if dtype == "bfloat16":
        if k.lanes == 16 and k.target.has("avx512bf16"):
            narrow = k.intrinsic("x86.avx512bf16.cvtneps2bf16.512", k.vector("bfloat"), value)
            return narrow.cast("bitcast", "i16")
        if k.target.has("bf16"):
            return value.cast("fptrunc", "bfloat").cast("bitcast", "i16")
        bits = value.cast("bitcast", "i32")
        rounded = k.select(value.differs(value), 0x7FC00000, bits + 0x7FFF + ((bits >> 16) & 1))
        return (rounded >> 16).cast("trunc", "i16")
    low, high = _RANGES[dtype]
    clamped = k.min(k.select(value > low, value, low), high)
    # Adding 1.5 * 2**23 leaves the nearest integer in the low bits.
    return (clamped + 12582912.0).cast("bitcast", "i32").cast("trunc", "i8")


def transpose(k: Builder, rows: list[Value]) -> list[Value]:
    """A square of vectors, by interleaving halves log2(lanes) times."""
    lanes, half = k.lanes, k.lanes // 2
    low = [lane // 2 + lanes * (lane % 2) for lane in range(lanes)]
    high = [lane + half for lane in low]
    for _ in range(lanes.bit_length() - 1):
        rows = [k.shuffle(rows[i], rows[i + half], o) for i in range(half) for o in (low, high)]
    return rows


def _lane(vector: Value, lane: int) -> Value:
    element = vector.type.strip("<>").rpartition(" ")[2]
    return vector.k.emit(element, f"extractelement {vector}, i32 {lane}")
