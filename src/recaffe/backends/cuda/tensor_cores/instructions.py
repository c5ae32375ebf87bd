"""The tensor cores' instructions, as C functions that start the product of two tiles.

A warp owns 16 rows. Lane 4g + t holds rows g and g + 8 of columns 8j + 2t and 8j + 2t + 1, as
sums[4j] to sums[4j + 3]. Names and layouts are those of NVIDIA's "Parallel Thread Execution ISA".
"""

from __future__ import annotations

from collections.abc import Iterable

from recaffe.backends.gpu.dialect import source_file

# By the type of the first operand: the terms in 32 bytes, and the types of sums and operands.
_FORMS = {
    "float16": "k16.f32.f16.f16",
    "bfloat16": "k16.f32.bf16.bf16",
    "uint8": "k32.s32.u8.s8",
    "int8": "k32.s32.s8.s8",
}
_WGMMA = "wgmma.mma_async.sync.aligned.m64n"
_FENCE, _COMMIT = "wgmma.fence.sync.aligned;", "wgmma.commit_group.sync.aligned;"
# A line of a tile is this many instructions long.
_STEPS = 4


def has_warpgroups(capability: int) -> bool:
    """Whether the card has wgmma, by which four warps multiply tiles in place. Only Hopper does."""
    return capability == 90


def definitions(dtype: str, columns: int, capability: int) -> tuple[str, str]:
    """The C of all that product.cu calls. Its multiplication is named `multiply_<dtype>`."""
    if dtype == "float32":
        multiply = _split(columns)
    elif has_warpgroups(capability):
        multiply = _by_warpgroup(dtype, columns)
    else:
        multiply = _by_warp(dtype, columns)
    return source_file(__package__, "primitives.h"), multiply


def sum_type(dtype: str) -> str:
    return "int" if "int8" in dtype else "float"


def _by_warpgroup(dtype: str, columns: int) -> str:
    count, is_float = columns // 2, sum_type(dtype) == "float"
    lines = ["{ .reg .b64 a, b;", _FENCE]
    for step in range(_STEPS):
        lines.append(f"add.s64 a, %{count}, {2 * step}; add.s64 b, %{count + 1}, {2 * step};")
        lines.append(
            f"{_WGMMA}{columns}{_FORMS[dtype]} {_registers(0, count)}, a, b, 1"
            f"{', 1, 1, 0, 0' * is_float};"
        )
    return f"""
FUNCTION void multiply_{dtype}(
    {sum_type(dtype)} (&sums)[{count}], const uchar* a, const uchar* b) {{
    asm volatile({_quoted([*lines, _COMMIT, "}"])}
        : {_operands("+f" if is_float else "+r", "sums", count)}
        : "l"(descriptor(a + THREAD / 128 * 64 * 128)), "l"(descriptor(b))
        : "memory");
}}"""


def _by_warp(dtype: str, columns: int) -> str:
    depth, total, *operands = _FORMS[dtype].split(".")
    mma = f"mma.sync.aligned.m16n8{depth}.row.col.{'.'.join([total, *operands, total])}"
    sums = _registers(0, 4)
    return f"""
FUNCTION void multiply_{dtype}(
    {sum_type(dtype)} (&sums)[{columns // 2}], const uchar* a, const uchar* b) {{
    const uint lane = THREAD % 32;
    EACH(step, {_STEPS}) {{
        uint left[4], right[4];
        load_fragments(left, a, THREAD / 32 * 16 + lane % 16, 2 * step + lane / 16);
        EACH(j, {columns // 8}) {{
            if (j % 2 == 0) {{
                load_fragments(right, b, 8 * j + lane / 16 * 8 + lane % 8, 2 * step + lane / 8 % 2);
            }}
            asm("{mma} {sums}, {_registers(4, 4)}, {_registers(8, 2)}, {sums};"
                : {_operands("+f" if total == "f32" else "+r", "(sums + 4 * j)", 4)}
                : {_operands("r", "left", 4)}, {_operands("r", "(right + j % 2 * 2)", 2)});
        }}
    }}
}}"""


def _split(columns: int) -> str:
    """The C that multiplies float32 tiles as TF32 heads and bfloat16 pairs.

    `a` is this lane's words of the pairs and then of the heads, and `b` a tile of each. The pairs
    go first: their products are small, so truncating those sums loses nothing.
    """
    count, lines = columns // 2, ["{ .reg .b64 b;"]
    forms = ("k16.f32.bf16.bf16", ", 1, 1, 0"), ("k8.f32.tf32.tf32", ", 1, 1")
    for plane, (form, options) in enumerate(forms):
        lines.append(_FENCE)
        for step in range(_STEPS):
            words = _registers(count + 16 * plane + 4 * step, 4)
            lines.append(f"add.s64 b, %{count + 32}, {8 * columns * plane + 2 * step};")
            lines.append(
                f"{_WGMMA}{columns}{form} {_registers(0, count)}, {words}, b, "
                f"{int(plane + step > 0)}{options};"
            )
    return f"""
FUNCTION void multiply_float32(float (&sums)[{count}], const uint (&a)[32], const uchar* b) {{
    asm volatile({_quoted([*lines, _COMMIT, "}"])}
        : {_operands("=f", "sums", count)}
        : {_operands("r", "a", 32)}, "l"(descriptor(b))
        : "memory");
}}"""


def _registers(first: int, count: int) -> str:
    return "{" + ", ".join(f"%{first + n}" for n in range(count)) + "}"


def _operands(constraint: str, array: str, count: int) -> str:
    return ", ".join(f'"{constraint}"({array}[{n}])' for n in range(count))


def _quoted(lines: Iterable[str]) -> str:
    return "\n".join(f'"{line}\\n"' for line in lines)
