"""Which precisions a processor computes in."""

from __future__ import annotations

import functools
import logging

from recaffe.codegen.target import Target

logger = logging.getLogger(__name__)


def has_bf16(target: Target) -> bool:
    return target.lanes == 16 and target.has("avx512bf16")


def has_int8(target: Target) -> bool:
    return target.has("avx512vnni" if target.lanes == 16 else "avxvnni")


@functools.cache
def usable(target: Target, precision: str) -> str:
    """The precision asked for, or else float32, with one notice."""
    if precision == "float32" or {"bf16": has_bf16, "int8": has_int8}.get(precision, _never)(
        target
    ):
        return precision
    reason = {
        "bf16": "This processor has no bf16 instructions (AVX-512 BF16)",
        "int8": "This processor has no int8 dot product (VNNI)",
    }.get(precision, f"The precision {precision} is for GPUs")
    logger.warning("%s, so the net runs in float32.", reason)
    return "float32"


def _never(target: Target) -> bool:
    return False
