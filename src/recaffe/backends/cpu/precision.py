"""Which precisions a processor computes in."""

from __future__ import annotations

import functools
import logging

from recaffe.backends.cpu.instruction_sets.base import InstructionSet

logger = logging.getLogger(__name__)

_OPERANDS = {"float32": "float32", "bf16": "bfloat16", "int8": "int8"}


@functools.cache
def usable(instructions: InstructionSet, precision: str) -> str:
    """The precision asked for, or else float32, with one notice."""
    if precision not in _OPERANDS:
        reason = f"The precision {precision} is for GPUs"
    elif not instructions.multiplies(_OPERANDS[precision]):
        reason = f"This processor has no {precision} instructions ({instructions.needs[precision]})"
    else:
        return precision
    logger.warning("%s, so the net runs in float32.", reason)
    return "float32"
