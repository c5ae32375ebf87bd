"""What emulation cannot show: that LLVM knows each instruction, and that old code is not reused."""

import shutil
from pathlib import Path

import pytest

import recaffe
from recaffe.backends.cpu.instruction_sets import amx, instruction_set
from recaffe.backends.cpu.kernels.matrix_tile import matrix_multiply_kernel
from recaffe.backends.cpu.kernels.tile import tile_kernel
from recaffe.codegen import jit
from recaffe.codegen.target import Target

X86, ARM = "x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"
AMX = Target(X86, "sapphirerapids", "+avx512bw,+avx512vnni,+amx-bf16,+amx-int8")
TARGETS = {
    "MatrixMultiplier": AMX,
    "Bf16": Target(X86, "cooperlake", "+avx512bw,+avx512vnni,+avx512bf16"),
    "Vnni": Target(X86, "alderlake", "+avx2,+avxvnni"),
    "BytePairs": Target(X86, "haswell", "+avx2"),
    "DotProduct": Target(ARM, "generic", "+neon,+dotprod"),
    "TwoByTwo": Target(ARM, "generic", "+neon,+dotprod,+i8mm,+bf16"),
}


@pytest.mark.parametrize("kind", TARGETS)
def test_each_multiplier_compiles_for_its_processor(monkeypatch, kind):
    monkeypatch.setattr(amx, "is_permitted", lambda: True)
    multipliers = instruction_set.__wrapped__(TARGETS[kind]).multipliers
    assert kind in [type(multiplier).__name__ for multiplier in multipliers]
    for multiplier in multipliers:
        kernel = jit.Kernel(tile_kernel, (multiplier, 3, 1, 64, (8, 1)))
        if isinstance(multiplier, amx.MatrixMultiplier):
            kernel = jit.Kernel(matrix_multiply_kernel, (multiplier, False, False))
        _, code = jit.compile_kernel(kernel, TARGETS[kind], "kernel")
        # An intrinsic that LLVM does not know becomes a call to a function of its name.
        assert b"llvm." not in code


def test_amx_is_not_used_without_the_systems_permission(monkeypatch):
    monkeypatch.setattr(amx, "is_permitted", lambda: False)
    assert type(instruction_set.__wrapped__(AMX).multiplier("int8")).__name__ == "Vnni"


@pytest.mark.parametrize(
    "changed",
    [
        "codegen/builder.py",
        "graph/scalar.py",
        "backends/convolution/winograd.py",
        "backends/cpu/select.py",
        "backends/cpu/instruction_sets/x86.py",
        "backends/cpu/kernels/tile.py",
    ],
)
def test_the_kernel_cache_sees_every_file_that_shapes_code(monkeypatch, tmp_path, changed):
    for folder in ("codegen", "graph", "backends"):
        source = Path(recaffe.__file__).parent / folder
        shutil.copytree(source, tmp_path / folder, ignore=shutil.ignore_patterns("__pycache__"))
    monkeypatch.setattr(jit, "__file__", str(tmp_path / "codegen" / "jit.py"))
    monkeypatch.setattr(jit, "_file_digest", jit._file_digest.__wrapped__)
    before = jit._source_digest.__wrapped__()
    with (tmp_path / changed).open("a") as file:
        file.write("# An upgrade.\n")
    assert jit._source_digest.__wrapped__() != before
