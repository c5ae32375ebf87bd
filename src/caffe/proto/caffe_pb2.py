"""The messages of BVLC Caffe's master branch, field for field, and what the forks add to them.

An added field has a number that no fork uses. So the fork's settings in a binary caffemodel stay
unread, and are written back as they were.
"""

import typing as _typing

from recaffe.formats.caffe.schema import compiled as _compiled
from recaffe.formats.caffe.schema import loader as _loader

globals().update(_loader.load(_compiled.PUBLIC, __name__))

if _typing.TYPE_CHECKING:

    def __getattr__(name: str) -> _typing.Any: ...
