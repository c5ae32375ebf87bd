"""The part of cuDNN 9's backend API that we use. Names are those of cudnn_graph.h."""

from __future__ import annotations

import ctypes
import functools
from enum import IntEnum
from typing import Any

from recaffe.backends.cuda.libraries import Library, find

SIGNATURES = {
    "Create": "p",
    "SetStream": "pp",
    "BackendCreateDescriptor": "ip",
    "BackendDestroyDescriptor": "p",
    "BackendFinalize": "p",
    "BackendSetAttribute": "piiqp",
    "BackendGetAttribute": "piiqpp",
    "BackendExecute": "ppp",
}

# Each CUDNN_BACKEND_*_DESCRIPTOR.
KINDS = {
    "POINTWISE": 0,
    "CONVOLUTION": 1,
    "ENGINE": 2,
    "ENGINECFG": 3,
    "ENGINEHEUR": 4,
    "EXECUTION_PLAN": 5,
    "OPERATION_CONVOLUTION_FORWARD": 10,
    "OPERATION_CONVOLUTION_BACKWARD_FILTER": 11,
    "OPERATION_CONVOLUTION_BACKWARD_DATA": 12,
    "OPERATION_POINTWISE": 13,
    "OPERATIONGRAPH": 15,
    "VARIANT_PACK": 16,
    "TENSOR": 17,
}


class Type(IntEnum):
    HANDLE = 0
    DATA_TYPE = 1
    BOOLEAN = 2
    INT64 = 3
    FLOAT = 4
    VOID_PTR = 6
    CONVOLUTION_MODE = 7
    HEUR_MODE = 8
    NUMERICAL_NOTE = 11
    POINTWISE_MODE = 14
    BACKEND_DESCRIPTOR = 15
    BEHAVIOR_NOTE = 19


class Value(IntEnum):
    DATA_FLOAT = 0
    DATA_HALF = 2
    DATA_BFLOAT16 = 9
    CROSS_CORRELATION = 1
    POINTWISE_ADD = 0
    POINTWISE_RELU_FWD = 100
    HEUR_MODE_A = 3
    NUMERICAL_NOTE_TENSOR_CORE = 0
    NUMERICAL_NOTE_DOWN_CONVERT_INPUTS = 1
    NUMERICAL_NOTE_REDUCED_PRECISION_REDUCTION = 2
    NUMERICAL_NOTE_FFT = 3
    NUMERICAL_NOTE_NONDETERMINISTIC = 4
    NUMERICAL_NOTE_WINOGRAD = 5
    NUMERICAL_NOTE_WINOGRAD_TILE_13x13 = 8
    BEHAVIOR_NOTE_RUNTIME_COMPILATION = 0


_ELEMENTS: dict[Type, Any] = {
    Type.HANDLE: ctypes.c_void_p,
    Type.BOOLEAN: ctypes.c_bool,
    Type.INT64: ctypes.c_int64,
    Type.FLOAT: ctypes.c_float,
    Type.VOID_PTR: ctypes.c_void_p,
    Type.BACKEND_DESCRIPTOR: ctypes.c_void_p,
}
_LINK = Type.BACKEND_DESCRIPTOR


def _run(kind: str, first: int, **types: Type) -> dict[str, tuple[int, Type]]:
    return {f"{kind}_{name}": (first + i, type) for i, (name, type) in enumerate(types.items())}


def _convolution(kind: str, first: int, *tensors: str) -> dict[str, tuple[int, Type]]:
    links = dict.fromkeys(("CONV_DESC", *tensors), _LINK)
    return _run(f"OPERATION_CONVOLUTION_{kind}", first, ALPHA=Type.FLOAT, BETA=Type.FLOAT, **links)


# Each CUDNN_ATTR_*, in runs of consecutive numbers.
ATTRIBUTES = {
    **_run("POINTWISE", 0, MODE=Type.POINTWISE_MODE, MATH_PREC=Type.DATA_TYPE),
    **_run("CONVOLUTION", 100, COMP_TYPE=Type.DATA_TYPE, CONV_MODE=Type.CONVOLUTION_MODE),
    **_run("CONVOLUTION", 102, DILATIONS=Type.INT64, FILTER_STRIDES=Type.INT64),
    **_run("CONVOLUTION", 104, POST_PADDINGS=Type.INT64, PRE_PADDINGS=Type.INT64),
    **_run("CONVOLUTION", 106, SPATIAL_DIMS=Type.INT64),
    **_run("ENGINEHEUR", 200, MODE=Type.HEUR_MODE, OPERATION_GRAPH=_LINK, RESULTS=_LINK),
    **_run("ENGINECFG", 300, ENGINE=_LINK),
    **_run("EXECUTION_PLAN", 400, HANDLE=Type.HANDLE, ENGINE_CONFIG=_LINK),
    **_run("EXECUTION_PLAN", 402, WORKSPACE_SIZE=Type.INT64),
    **_convolution("FORWARD", 700, "W", "X", "Y"),
    **_convolution("BWD_DATA", 706, "W", "DX", "DY"),
    **_convolution("BWD_FILTER", 712, "DW", "X", "DY"),
    **_run("OPERATION_POINTWISE", 750, PW_DESCRIPTOR=_LINK, XDESC=_LINK, BDESC=_LINK, YDESC=_LINK),
    **_run("OPERATION_POINTWISE", 754, ALPHA1=Type.FLOAT, ALPHA2=Type.FLOAT),
    **_run("OPERATIONGRAPH", 800, HANDLE=Type.HANDLE, OPS=_LINK),
    **_run("TENSOR", 900, BYTE_ALIGNMENT=Type.INT64, DATA_TYPE=Type.DATA_TYPE),
    **_run("TENSOR", 902, DIMENSIONS=Type.INT64, STRIDES=Type.INT64),
    **_run("TENSOR", 906, UNIQUE_ID=Type.INT64, IS_VIRTUAL=Type.BOOLEAN),
    **_run("VARIANT_PACK", 1000, UNIQUE_IDS=Type.INT64, DATA_POINTERS=Type.VOID_PTR),
    **_run("VARIANT_PACK", 1003, WORKSPACE=Type.VOID_PTR),
    **_run("ENGINE", 1301, GLOBAL_INDEX=Type.INT64),
    **_run("ENGINE", 1303, NUMERICAL_NOTE=Type.NUMERICAL_NOTE),
    **_run("ENGINE", 1305, BEHAVIOR_NOTE=Type.BEHAVIOR_NOTE),
}


@functools.cache
def library() -> Library:
    return Library(find("cudnn"), "cudnn", SIGNATURES, "GetErrorString")


def version() -> int:
    return int(library().raw.cudnnGetVersion())


class Descriptor:
    """One of cuDNN's backend descriptors.

    Given `attributes`, it is finalized. They are named without their kind, in lower case.
    """

    pointer = 0

    def __init__(self, kind: str, **attributes: Any) -> None:
        self._library, self._prefix = library(), kind.replace("BACKWARD", "BWD")
        self.pointer = self._library.create("BackendCreateDescriptor", before=(KINDS[kind],))
        # The descriptors that this one names must outlive it.
        self._attributes = attributes
        for name, value in attributes.items():
            number, type = ATTRIBUTES[f"{self._prefix}_{name.upper()}"]
            array = _array(type, list(value) if isinstance(value, list | tuple) else [value])
            self._library.call("BackendSetAttribute", self.pointer, number, type, len(array), array)
        if attributes:
            self._library.call("BackendFinalize", self.pointer)

    def __del__(self) -> None:
        if self.pointer:
            self._library.call("BackendDestroyDescriptor", self.pointer)

    def numbers(self, name: str, most: int = 1) -> list[int]:
        count, array = self._get(name, [0] * most)
        return list(array[:count])

    def descriptors(self, name: str, kind: str, most: int = 1) -> list[Descriptor]:
        found = [Descriptor(kind) for _ in range(most)]
        for descriptor in found:
            descriptor._attributes = {"source": self}
        return found[: self._get(name, found)[0]]

    def count(self, name: str) -> int:
        return self._get(name, [])[0]

    def _get(self, name: str, places: list[Any]) -> tuple[int, Any]:
        number, type = ATTRIBUTES[f"{self._prefix}_{name.upper()}"]
        array, count = _array(type, places) if places else None, ctypes.c_int64()
        wanted = number, type, len(places), ctypes.byref(count), array
        self._library.call("BackendGetAttribute", self.pointer, *wanted)
        return count.value, array


def _array(type: Type, values: list[Any]) -> Any:
    if type == _LINK:
        values = [value.pointer for value in values]
    return (_ELEMENTS.get(type, ctypes.c_int) * len(values))(*values)
