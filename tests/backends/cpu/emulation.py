"""Processors that this one is not: their special instructions, written out in plain IR.

Each follows its maker's pseudocode. All else about such a processor's kernels is the real thing.
"""

import hashlib
from pathlib import Path

from recaffe.backends.cpu.instruction_sets import amx
from recaffe.codegen import jit
from recaffe.codegen.builder import Builder, Value
from recaffe.codegen.target import Target, host_target

_AVX512 = "+avx2,+avx512bw,+avx512vnni,+avx512bf16"
_X86, _ARM = "x86_64-emulated", "aarch64-emulated"
# The kernel cache must see a change to this file, or to the processor that the code is really for.
_NAME = hashlib.sha256(Path(__file__).read_bytes() + repr(host_target()).encode()).hexdigest()
TARGETS = {
    "emulated amx": Target(_X86, _NAME, _AVX512 + ",+amx-bf16,+amx-int8"),
    "emulated avx512": Target(_X86, _NAME, _AVX512),
    "emulated avxvnni": Target(_X86, _NAME, "+avx2,+avxvnni"),
    "emulated dotprod": Target(_ARM, _NAME, "+neon,+dotprod"),
    "emulated i8mm": Target(_ARM, _NAME, "+neon,+dotprod,+i8mm,+bf16"),
}
_ROWS = 16


def install(monkeypatch):
    """Compile the kernels of `TARGETS` for this processor."""
    real, real_cast = Builder.intrinsic, Value.cast

    def intrinsic(k, name, type, *arguments):
        if k.target in TARGETS.values():
            for part, emulate in _INSTRUCTIONS.items():
                if part in name:
                    return emulate(k, *arguments)
        return real(k, name, type, *arguments)

    def cast(value, how, element):
        return _to_bf16(value.k, value) if how == "fptrunc" else real_cast(value, how, element)

    def on_host(make):
        return lambda target: make(host_target() if target in TARGETS.values() else target)

    monkeypatch.setattr(Builder, "intrinsic", intrinsic)
    monkeypatch.setattr(Value, "cast", cast)
    monkeypatch.setattr(jit, "_machine", on_host(jit._machine))
    monkeypatch.setattr(jit, "_new_machine", on_host(jit._new_machine))
    monkeypatch.setattr(amx, "is_permitted", lambda: True)


def _words(value):
    type = value.k.vector("i32")
    return value.k.emit(type, f"bitcast {value} to {type}")


def _parts(value, kind):
    """What each word holds, from its low end, as vectors of int32 or float32."""
    words = _words(value)
    if kind == "bf16":
        return [(part & -0x10000).cast("bitcast", "float") for part in (words << 16, words)]
    shift = "ashr" if kind == "signed" else "lshr"
    return [(words << (24 - 8 * byte)).binary(shift, 24) for byte in range(4)]


def _dot(a_kind, b_kind):
    def dot(k, total, a, b):
        for x, y in zip(_parts(a, a_kind), _parts(b, b_kind), strict=True):
            total = total + x * y
        return total

    return dot


def _two_by_two(a_kind, b_kind):
    """Lane 2i + j sums row i of `a` with row j of `b`. A row is two words."""

    def multiply(k, total, a, b):
        a, b = _words(a), _words(b)
        for word in (0, 1):
            rows = k.shuffle(a, a, [2 * i + word for i in (0, 0, 1, 1)])
            columns = k.shuffle(b, b, [2 * j + word for j in (0, 1, 0, 1)])
            total = _dot(a_kind, b_kind)(k, total, rows, columns)
        return total

    return multiply


def _to_bf16(k, value):
    bits = value.cast("bitcast", "i32")
    rounded = k.select(value.differs(value), 0x7FC00000, bits + 0x7FFF + ((bits >> 16) & 1))
    return (rounded >> 16).cast("trunc", "i16").cast("bitcast", "bfloat")


def _address(k, pointer):
    return k.emit("i64", f"ptrtoint {pointer} to i64")


def _configure(k, pointer):
    """Each register gets the rows that the configuration gives it, so a wrong one shows."""
    k.tile_memory, k.tile_configuration = k.stack(8 * _ROWS * 64), k.stack(64)
    k.store(k.load(k.vector("i32"), _address(k, pointer)), k.tile_configuration)


def _shape(k, register):
    """The register's rows, and the bytes in each."""
    number = int(register.text)
    rows = k.load("i8", k.tile_configuration, 48 + number).cast("zext", "i64")
    row_bytes = k.load("i16", k.tile_configuration, 16 + 2 * number).cast("zext", "i64")
    return k.select(k.load("i8", k.tile_configuration).equals(1), rows, 0), row_bytes


def _rows(k, register):
    """A loop over the register's rows."""
    return k.loop(0, _shape(k, register)[0])


def _row(k, register, row):
    return k.tile_memory + (row + int(register.text) * _ROWS) * 64


def _zero(k, register):
    with _rows(k, register) as row:
        k.store(k.floats(0), _row(k, register, row))


def _load(k, register, pointer, stride):
    with _rows(k, register) as row, k.loop(0, _shape(k, register)[1], 4) as at:
        k.store(k.load("i32", _address(k, pointer), row * stride + at), _row(k, register, row), at)


def _store(k, register, pointer, stride):
    with _rows(k, register) as row:
        k.store(k.load(k.vector("i32"), _row(k, register, row)), _address(k, pointer), row * stride)


def _tile_dot(a_kind, b_kind):
    def multiply(k, c, a, b):
        (m, n), (a_rows, a_bytes), (depth, b_bytes) = (_shape(k, each) for each in (c, a, b))
        # The processor faults on any other shapes.
        fits = m.equals(a_rows) & a_bytes.equals(depth * 4) & n.equals(b_bytes) & n.equals(64)
        with k.when(fits), _rows(k, c) as row, _rows(k, b) as word:
            total = k.load(k.vector("float" if a_kind == "bf16" else "i32"), _row(k, c, row))
            factor = k.splat(k.load("i32", _row(k, a, row), word * 4))
            line = k.load(k.vector("i32"), _row(k, b, word))
            k.store(_dot(a_kind, b_kind)(k, total, factor, line), _row(k, c, row))

    return multiply


def _nothing(k, *_):
    pass


_INSTRUCTIONS = {
    "vpdpbusd": _dot("unsigned", "signed"),
    "avx512bf16.dpbf16ps": _dot("bf16", "bf16"),
    "cvtneps2bf16": _to_bf16,
    "neon.sdot": _dot("signed", "signed"),
    "neon.smmla": _two_by_two("signed", "signed"),
    "neon.usmmla": _two_by_two("unsigned", "signed"),
    "neon.bfmmla": _two_by_two("bf16", "bf16"),
    "ldtilecfg": _configure,
    "tilerelease": _nothing,
    "tilezero": _zero,
    "tileloadd": _load,
    "tilestored64": _store,
    "tdpbf16ps": _tile_dot("bf16", "bf16"),
    "tdpbusd": _tile_dot("unsigned", "signed"),
    "tdpbssd": _tile_dot("signed", "signed"),
    "x86.sse": _nothing,
    "aarch64.isb": _nothing,
}
