"""Intel's AMX: eight registers of 16 rows of 16 words, and an instruction that multiplies two."""

from __future__ import annotations

import ctypes
import functools
import struct
import sys
from collections.abc import Mapping

from recaffe.backends.cpu.instruction_sets.base import InstructionSet, Multiplier
from recaffe.backends.cpu.instruction_sets.x86 import X86
from recaffe.codegen.builder import Builder, Operand, Value
from recaffe.codegen.target import Target

# The rows of a register, and the words in each.
SIDE = 16
_INSTRUCTIONS = {"bfloat16": "tdpbf16ps", "uint8": "tdpbusd", "int8": "tdpbssd"}
# Palette 1, then for each register the bytes in a row, and then its rows.
_CONFIGURATION = struct.pack("<B15x8H16x8B8x", 1, *[SIDE * 4] * 8, *[SIDE] * 8)
_BYTES_OFFSET, _ROWS_OFFSET = 16, 48
_ARCH_PRCTL, _ARCH_REQ_XCOMP_PERM, _XFEATURE_XTILEDATA = 158, 0x1023, 18


class MatrixMultiplier(Multiplier):
    """AMX's product of matrix registers.

    Its tile is two registers by two. `matrix_tile` is the kernel that drives it.
    """

    # An eighth at best, but operands seldom arrive that fast.
    cost = 0.25

    @property
    def widths(self) -> range:
        return range(2, 3)

    def rows(self, vectors: int) -> int:
        return 2 * SIDE

    def spare_lines(self, words: int) -> int:
        return SIDE if words % SIDE else 0

    def begin(self, k: Builder, rows: Mapping[int, Value], words: Mapping[int, Value]) -> None:
        """Give these registers so many rows or words, and the others all. This clears them.

        Other libraries configure the registers too, so each use must begin afresh.
        """
        configuration = k.stack(len(_CONFIGURATION))
        for index, word in enumerate(struct.unpack("<8q", _CONFIGURATION)):
            k.set_word(configuration, index, word)
        for register, count in rows.items():
            k.store(count.cast("trunc", "i8"), configuration, _ROWS_OFFSET + register)
        for register, count in words.items():
            k.store((count * 4).cast("trunc", "i16"), configuration, _BYTES_OFFSET + 2 * register)
        k.intrinsic("x86.ldtilecfg", "void", k.pointer(configuration))

    def end(self, k: Builder) -> None:
        k.intrinsic("x86.tilerelease", "void")

    def zero(self, k: Builder, register: int) -> None:
        k.intrinsic("x86.tilezero", "void", k.constant("i8", register))

    def load(
        self, k: Builder, register: int, address: Value, row_bytes: Operand, is_reused: bool = True
    ) -> None:
        """Fill a register. What is not reused is the first to leave the first-level cache."""
        place = k.pointer(address), k.integer(row_bytes)
        k.intrinsic(
            f"x86.tileloadd{'' if is_reused else 't1'}64",
            "void",
            k.constant("i8", register),
            *place,
        )

    def store(self, k: Builder, register: int, address: Value, row_bytes: Operand) -> None:
        place = k.pointer(address), k.integer(row_bytes)
        k.intrinsic("x86.tilestored64", "void", k.constant("i8", register), *place)

    def multiply(self, k: Builder, total: int, a: int, b: int) -> None:
        registers = (k.constant("i8", register) for register in (total, a, b))
        k.intrinsic(f"x86.{_INSTRUCTIONS[self.dtype]}", "void", *registers)


def is_usable(target: Target) -> bool:
    return all(map(target.has, ("avx512bw", "amx-bf16", "amx-int8"))) and is_permitted()


@functools.cache
def is_permitted() -> bool:
    """Ask the system for the use of AMX.

    Linux kills a process that uses the registers without having asked for them.
    """
    if sys.platform != "linux":
        return False
    request = map(ctypes.c_long, (_ARCH_PRCTL, _ARCH_REQ_XCOMP_PERM, _XFEATURE_XTILEDATA))
    return bool(ctypes.CDLL(None).syscall(*request) == 0)


def instructions() -> InstructionSet:
    narrow = (MatrixMultiplier(dtype, SIDE, 32) for dtype in _INSTRUCTIONS)
    return X86((Multiplier("float32", SIDE, 32), *narrow))
