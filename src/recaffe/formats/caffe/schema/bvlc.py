"""BVLC's messages alone. What passes through them, Caffe can read."""

from typing import TYPE_CHECKING, Any

from recaffe.formats.caffe.schema.compiled import BVLC
from recaffe.formats.caffe.schema.loader import load

globals().update(load(BVLC, __name__))

if TYPE_CHECKING:

    def __getattr__(name: str) -> Any: ...
