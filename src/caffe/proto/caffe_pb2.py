"""The messages of BVLC Caffe's master branch, field for field."""

import typing as _typing

from recaffe.formats.caffe.schema import compiled as _compiled
from recaffe.formats.caffe.schema import loader as _loader

globals().update(_loader.load(_compiled.BVLC, __name__))

if _typing.TYPE_CHECKING:

    def __getattr__(name: str) -> _typing.Any: ...
