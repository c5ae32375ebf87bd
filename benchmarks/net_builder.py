"""Writing a net as a list of layers with their shapes, from which each engine's form is made."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Layer:
    """One layer. `shape` is its top's, and `settings` are the fields of its parameter message."""

    name: str
    type: str
    bottoms: tuple[str, ...]
    top: str
    shape: Shape
    settings: dict[str, Any] = field(default_factory=dict)
    parameters: tuple[Shape, ...] = ()
    multiply_adds: int = 0

    @property
    def tops(self) -> list[str]:
        """A Slice has two halves."""
        return {"Slice": [self.top, f"{self.top}_rest"], "Silence": []}.get(self.type, [self.top])

    @property
    def window(self) -> tuple[int, int, int]:
        """Kernel size, stride and padding, the same on every spatial axis."""
        return self.settings["kernel_size"], self.settings["stride"], self.settings["pad"]


class Builder:
    """Appends layers. Each method reads the latest top unless told another, and returns its own."""

    def __init__(self, data: Shape) -> None:
        self.layers = [Layer("data", "Input", (), "data", data)]
        self.filler: dict[str, Any] = {"type": '"msra"'}

    @property
    def top(self) -> str:
        return self.layers[-1].top

    def shape(self, blob: str) -> Shape:
        return next(layer.shape for layer in self.layers if blob in layer.tops)

    def add(self, name: str, type: str, bottoms: tuple[str, ...], shape: Shape, *rest: Any) -> str:
        self.layers.append(Layer(name, type, bottoms, name, shape, *rest))
        return name

    def in_place(self, suffix: str, type: str, *rest: Any) -> str:
        top = self.top
        self.layers.append(Layer(f"{top}_{suffix}", type, (top,), top, self.shape(top), *rest))
        return top

    def relu(self) -> str:
        return self.in_place("relu", "ReLU")

    def conv(
        self,
        name: str,
        outputs: int,
        kernel: int,
        stride: int = 1,
        pad: int = 0,
        *,
        bottom: str = "",
        group: int = 1,
        norm: bool = False,
        relu: bool = True,
        transposed: bool = False,
    ) -> str:
        """A convolution, then BatchNorm and Scale in place of its bias if `norm`, then ReLU."""
        bottom = bottom or self.top
        batch, inputs, *before = self.shape(bottom)
        if transposed:
            after = [stride * (n - 1) + kernel - 2 * pad for n in before]
            channels, positions = (inputs, outputs // group), before
        else:
            after = [(n + 2 * pad - kernel) // stride + 1 for n in before]
            channels, positions = (outputs, inputs // group), after
        weight = (*channels, *[kernel] * len(before))
        settings: dict[str, Any] = {"num_output": outputs, **_window(kernel, stride, pad)}
        if group > 1:
            settings["group"] = group
        if norm:
            settings["bias_term"] = "false"
        self.add(
            name,
            "Deconvolution" if transposed else "Convolution",
            (bottom,),
            (batch, outputs, *after),
            {**settings, "weight_filler": self.filler},
            (weight,) if norm else (weight, (outputs,)),
            batch * math.prod(positions) * math.prod(weight),
        )
        if norm:
            self.in_place("bn", "BatchNorm", {}, ((outputs,), (outputs,), (1,)))
            self.in_place("scale", "Scale", {"bias_term": "true"}, ((outputs,), (outputs,)))
        return self.relu() if relu else name

    def max_pool(self, name: str, kernel: int, stride: int, pad: int = 0, bottom: str = "") -> str:
        return self.pool(name, "MAX", kernel, stride, pad, bottom)

    def pool(self, name: str, kind: str, kernel: int, stride: int, pad: int, bottom: str) -> str:
        bottom = bottom or self.top
        batch, channels, *before = self.shape(bottom)
        after = [math.ceil((n + 2 * pad - kernel) / stride) + 1 for n in before]
        settings = {"pool": kind, **_window(kernel, stride, pad)}
        return self.add(name, "Pooling", (bottom,), (batch, channels, *after), settings)

    def global_pool(self, name: str) -> str:
        settings = {"pool": "AVE", "global_pooling": "true"}
        return self.add(name, "Pooling", (self.top,), (*self.shape(self.top)[:2], 1, 1), settings)

    def lrn(self, name: str) -> str:
        settings = {"local_size": 5, "alpha": 0.0001, "beta": 0.75}
        return self.add(name, "LRN", (self.top,), self.shape(self.top), settings)

    def dense(self, name: str, outputs: int) -> str:
        batch, *sample = self.shape(self.top)
        weight = (outputs, math.prod(sample))
        settings = {"num_output": outputs, "weight_filler": self.filler}
        rest = settings, (weight, (outputs,)), batch * math.prod(weight)
        return self.add(name, "InnerProduct", (self.top,), (batch, outputs), *rest)

    def residual_sum(self, name: str, skip: str) -> str:
        self.add(name, "Eltwise", (skip, self.top), self.shape(skip))
        return self.relu()

    def concat(self, name: str, *bottoms: str) -> str:
        batch, _, *space = self.shape(bottoms[0])
        channels = sum(self.shape(bottom)[1] for bottom in bottoms)
        return self.add(name, "Concat", bottoms, (batch, channels, *space))


def _window(kernel: int, stride: int, pad: int) -> dict[str, int]:
    return {"kernel_size": kernel, "stride": stride, "pad": pad}
