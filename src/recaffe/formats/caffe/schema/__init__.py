"""Caffe's protobuf messages.

`pb` is what the engine reads: BVLC's schema (bvlc.proto) with our additions and the forks'
(additions.proto). `bvlc` is BVLC's alone, for writing files that Caffe must read.
"""

from typing import Any, TypeAlias

from recaffe.formats.caffe.schema import pb

# The classes are made at run time, so the type checker cannot see their fields.
Message: TypeAlias = Any

__all__ = ["Message", "pb"]
