"""A kernel while it is written, and the launch that comes of it."""

from __future__ import annotations

import hashlib
import math
import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np

from recaffe.backends.gpu.dialect import Dialect
from recaffe.graph.views import View

# The widest load, in elements. Every slot must start on a multiple of it.
ALIGNMENT = 8
# Leaves room for the threads that overhang the last element.
_MOST_NARROW_ELEMENTS = 2**31 - 2**24
_LONGEST_VECTOR = 16
_DEFINED = re.compile(r"\n#define (\w+)")

Argument = View | np.generic


class Alarm(NamedTuple):
    """Where a kernel reports an overflow of float16: it lowers `word`, an int32, to `number`."""

    word: View
    number: int


class Target(NamedTuple):
    """What kernels are written for."""

    dialect: Dialect
    # Multiprocessors, or compute units.
    units: int
    # A power of two, 32 or more.
    group_size: int = 256
    alarm: Alarm | None = None
    # Whether to begin at the far end, which the kernel before has left in the cache.
    backwards: bool = False


class Launch(NamedTuple):
    """`groups` of `group_size` threads run the function `name`, which `source` defines.

    Equal names mean equal source. A view among the arguments stands for a pointer to its first
    element, and the NumPy scalars have their parameters' types.
    """

    label: str
    name: str
    source: str
    groups: tuple[int, int, int]
    group_size: int
    arguments: tuple[Argument, ...]
    # For CUDA alone: local memory besides the static, and functions that `source` calls.
    shared_bytes: int = 0
    definitions: tuple[str, ...] = ()


class Kernel:
    """Collects parameters. Each method adds some, and returns the C that stands for the value.

    `index_t` is unsigned, and has 64 bits only if one of `views`, or a count of `size`, needs
    them. Index arithmetic may wrap on its way to a valid offset.
    """

    def __init__(self, target: Target, label: str, views: Iterable[View], size: int = 0) -> None:
        self.target, self._label = target, label
        extents = [max(view.span, view.size) for view in views]
        self._is_wide = max([size, *extents]) > _MOST_NARROW_ELEMENTS
        self._parameters: list[str] = []
        self._statements: list[str] = []
        self._arguments: list[Argument] = []
        # The type, name and value of each scalar that will be passed in a vector.
        self._packed: list[tuple[str, str, np.generic]] = []
        self._alarm = ""

    def pointer(self, view: View, name: str = "") -> str:
        name, dialect = name or f"p{len(self._arguments)}", self.target.dialect
        words = {"name": name, "type": f"stored_{view.dtype}"}
        self._parameters.append(dialect.pointer_parameter.format(**words))
        self._statements.append(dialect.pointer_statement.format(**words))
        self._arguments.append(view)
        return name

    def index(self, value: int, name: str = "") -> str:
        if self._is_wide:
            return self._scalar("wide_t", np.uint64(value % 2**64), name)
        return self.word(value, name)

    def word(self, value: int, name: str = "") -> str:
        return self._scalar("uint", np.uint32(value % 2**32), name)

    def number(self, value: float) -> str:
        with np.errstate(over="ignore"):
            return self._scalar("float", np.float32(value), "")

    def divisor(self, value: int) -> str:
        """A format whose field is the index to be divided by `value`."""
        value = max(value, 1)
        if self._is_wide:
            return f"(({{}}) / {self.index(value)})"
        shift = (value - 1).bit_length()
        multiplier = (((1 << shift) - value) << 32) // value + 1
        return f"divide({{}}, {self.word(multiplier)}, {self.word(shift)})"

    def in_turn(self, counter: str, last: int) -> str:
        """The counter, or for a target that goes backwards, its distance from `last`."""
        mask, base = (-1, last + 1) if self.target.backwards else (0, 0)
        return f"(((index_t){counter} ^ {self.index(mask)}) + {self.index(base)})"

    def watch(self, value: str) -> str:
        """A statement that raises the target's alarm, if it has one, when `value` overflows."""
        if self.target.alarm is None:
            return ""
        if not self._alarm:
            word, number = self.target.alarm
            self._alarm = f"ATOMIC_MIN({self.pointer(word)}, (int){self.word(number)});"
        return f"if (fabs({value}) >= 65520.0f) {self._alarm}"

    def launch(
        self,
        body: str,
        groups: tuple[int, ...],
        group_size: int = 0,
        macros: Mapping[str, object] | None = None,
        residents: int = 0,
    ) -> Launch:
        """Finish the kernel with this body, and return its launch.

        `macros`, like those of `body`, hold for this kernel alone. A key may be `F(x)`. On CUDA,
        `residents` limits its registers so that that many groups share a multiprocessor.
        """
        bounds = f"GROUP_SIZE, {residents}" if residents else "GROUP_SIZE"
        group_size = group_size or self.target.group_size
        macros = {"GROUP_SIZE": group_size, **(macros or {})}
        lines = [f"#define {key} {_macro_text(value)}" for key, value in macros.items()]
        parameters, unpacking, vectors = self._vectors()
        lines += [
            f"KERNEL({bounds}) @({', '.join(parameters + self._parameters)}) {{",
            f"typedef {'wide_t' if self._is_wide else 'uint'} index_t;",
            *unpacking,
            *filter(None, self._statements),
            body,
            "}",
        ]
        text = "\n".join(lines)
        text += "".join(f"\n#undef {macro}" for macro in _DEFINED.findall(text))
        name = f"{self._label}_{hashlib.sha256(text.encode()).hexdigest()[:16]}"
        x, y, z = (*groups, 1, 1)[:3]
        source = text.replace("@", name, 1)
        return Launch(
            self._label, name, source, (x, y, z), group_size, (*vectors, *self._arguments)
        )

    def launch_over(
        self, body: str, count: int, width: int = 1, macros: Mapping[str, object] | None = None
    ) -> Launch:
        """Run `body` once for each `i` below `count` that is a multiple of `width`."""
        groups = ceil_div(count, width * self.target.group_size)
        group = self.in_turn("GROUP_X", groups - 1)
        start = f"const index_t i = ({group} * GROUP_SIZE + THREAD) * {width};"
        body = f"{start}\nif (i >= {self.index(count)}) return;\n{body}"
        return self.launch(body, (groups,), 0, macros)

    def _scalar(self, kind: str, value: np.generic, name: str) -> str:
        name = name or f"a{len(self._arguments) + len(self._packed)}"
        if self.target.dialect.packs_scalars and value.nbytes == 4:
            self._packed.append((kind, name, value))
        else:
            self._parameters.append(f"{kind} {name}")
            self._arguments.append(value)
        return name

    def _vectors(self) -> tuple[list[str], list[str], list[Argument]]:
        """The parameters that hold the packed scalars, the C that names each, and the arguments."""
        parameters, statements, arguments = [], [], list[Argument]()
        for first in range(0, len(self._packed), _LONGEST_VECTOR):
            scalars, vector = self._packed[first : first + _LONGEST_VECTOR], f"words{first}"
            length = max(power_of_two(len(scalars)), 2)
            parameters.append(f"uint{length} {vector}")
            for lane, (kind, name, _) in enumerate(scalars):
                statements.append(f"const {kind} {name} = as_{kind}({vector}.s{lane:x});")
            words = b"".join([value.tobytes() for _, _, value in scalars])
            arguments.append(np.void(words.ljust(4 * length, b"\0")))
        return parameters, statements, arguments


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def power_of_two(at_least: float) -> int:
    return 1 << (max(math.ceil(at_least), 1) - 1).bit_length()


def _macro_text(value: object) -> str:
    return str(int(value) if isinstance(value, bool) else value).replace("\n", " \\\n")
