"""The messages that definitions are read with: BVLC's, ours and the forks'."""

from typing import TYPE_CHECKING, Any

from recaffe.formats.caffe.schema.compiled import SUPERSET
from recaffe.formats.caffe.schema.loader import load

globals().update(load(SUPERSET, __name__))

if TYPE_CHECKING:

    def __getattr__(name: str) -> Any: ...
