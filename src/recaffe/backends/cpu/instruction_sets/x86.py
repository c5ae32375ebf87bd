"""SSE4, AVX2 and AVX-512, which differ in width and in their instructions for narrow types."""

from __future__ import annotations

from recaffe.backends.cpu.instruction_sets.base import InstructionSet, Multiplier, reinterpreted
from recaffe.codegen.builder import Builder, Value
from recaffe.codegen.target import Target

# By the number of lanes: bytes to 16-bit sums of pairs, and those to 32-bit sums of pairs.
_PAIR_SUMS = {
    4: ("ssse3.pmadd.ub.sw.128", "sse2.pmadd.wd"),
    8: ("avx2.pmadd.ub.sw", "avx2.pmadd.wd"),
    16: ("avx512.pmaddubs.w.512", "avx512.pmaddw.d.512"),
}


class X86(InstructionSet):
    needs = {"bf16": "AVX-512 BF16 or AMX", "int8": "SSE4"}  # noqa: RUF012


class Bf16(Multiplier):
    def multiply_add(self, k: Builder, a: Value, b: Value, total: Value) -> Value:
        pairs = (reinterpreted(words, "bfloat", 2) for words in (a, b))
        return k.intrinsic("x86.avx512bf16.dpbf16ps.512", total.type, total, *pairs)


class Vnni(Multiplier):
    """Unsigned bytes times signed ones."""

    @property
    def input_offset(self) -> int:
        return 128 if self.dtype == "int8" else 0

    def multiply_add(self, k: Builder, a: Value, b: Value, total: Value) -> Value:
        return k.intrinsic(f"x86.avx512.vpdpbusd.{self.lanes * 32}", total.type, total, a, b)


class BytePairs(Vnni):
    """VNNI's sum in three instructions. The first saturates, unless the weights prevent it."""

    cost = 2.6
    spare_registers = 3
    sums_pairs = True

    def multiply_add(self, k: Builder, a: Value, b: Value, total: Value) -> Value:
        (narrow, wide), halves = _PAIR_SUMS[self.lanes], f"<{2 * self.lanes} x i16>"
        pairs = k.intrinsic(f"x86.{narrow}", halves, *(reinterpreted(x, "i8", 4) for x in (a, b)))
        return total + k.intrinsic(f"x86.{wide}", total.type, pairs, k.constant(halves, 1))


def instructions(target: Target) -> InstructionSet:
    size = target.lanes, 32 if target.lanes == 16 else 16
    multipliers = [Multiplier("float32", *size)]
    if target.lanes == 16 and target.has("avx512bf16"):
        multipliers.append(Bf16("bfloat16", *size))
    has_vnni = target.has("avx512vnni" if target.lanes == 16 else "avxvnni")
    if target.lanes > 4 or target.has("sse4.2"):
        kind = Vnni if has_vnni else BytePairs
        multipliers += [kind(dtype, *size) for dtype in ("uint8", "int8")]
    return X86(tuple(multipliers))
