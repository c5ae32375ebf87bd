"""The instruction sets that kernels are generated for, a file for each family."""

from __future__ import annotations

import functools

from recaffe.backends.cpu.instruction_sets import amx, neon, x86
from recaffe.backends.cpu.instruction_sets.base import InstructionSet
from recaffe.codegen.target import Target


@functools.cache
def instruction_set(target: Target) -> InstructionSet:
    if target.is_x86:
        return amx.instructions() if amx.is_usable(target) else x86.instructions(target)
    return neon.instructions(target)
