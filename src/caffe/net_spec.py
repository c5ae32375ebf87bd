"""Nets written as Python expressions.

    n = NetSpec()
    n.data = layers.Input(shape=dict(dim=[1, 1, 28, 28]))
    n.pool = layers.Pooling(n.data, kernel_size=2, pool=params.Pooling.MAX)
    text = str(n.to_proto())

A keyword sets a field of the layer type's own settings, or else of the layer. `ntop` gives the
number of tops, and `in_place=True` reuses the bottoms' names. The result is a
`caffe_pb2.NetParameter`, unless a Pooling is given a list of sizes, which that class cannot hold.
"""

import difflib
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cache
from types import ModuleType
from typing import Any

import numpy as np

from caffe.proto import caffe_pb2
from recaffe.formats.caffe.schema import Message, pb


class Top:
    """Output number `n` of the layer `fn`."""

    def __init__(self, fn: "Function", n: int) -> None:
        self.fn = fn
        self.n = n

    def to_proto(self) -> Message:
        """The net that computes this top."""
        return to_proto(self)


class Function:
    """A layer: its type, the tops that it takes, and its keywords."""

    def __init__(self, type_name: str, inputs: Iterable[Top], params: Mapping[str, Any]) -> None:
        self.type_name = type_name
        self.inputs = tuple(inputs)
        for index, given in enumerate(self.inputs):
            if not isinstance(given, Top):
                raise TypeError(f"{type_name} input {index} is not a Top (type is {type(given)})")
        self.params = dict(params)
        self.ntop: int = self.params.pop("ntop", 1)
        self.in_place: bool = self.params.pop("in_place", False)
        self.tops = tuple(Top(self, n) for n in range(self.ntop))


class _NoSuchTop(KeyError, AttributeError):
    """An unknown name: a KeyError as in pycaffe, and an AttributeError for `hasattr` and `copy`."""


class NetSpec:
    """Tops, named by assigning them to attributes or items."""

    tops: "OrderedDict[str, Top | Function]"

    def __init__(self) -> None:
        vars(self)["tops"] = OrderedDict()

    def __setitem__(self, name: str, top: Any) -> None:
        self.tops[name] = top

    def __getitem__(self, name: str) -> Any:
        if name not in vars(self).get("tops", ()):
            raise _NoSuchTop(name)
        return self.tops[name]

    def __delitem__(self, name: str) -> None:
        del self.tops[name]

    __setattr__ = __setitem__
    __getattr__ = __getitem__

    def keys(self) -> list[str]:
        """The tops' names, in order. This, `vals` and `update` come from SSD."""
        return list(self.tops)

    def vals(self) -> list[Top | Function]:
        return list(self.tops.values())

    def update(self, name: str, params: Mapping[str, Any]) -> None:
        """Set keywords of the layer that makes the top `name`."""
        top = self.tops[name]
        (top.fn if isinstance(top, Top) else top).params.update(params)

    def to_proto(self) -> Message:
        """The net that computes every named top."""
        for name, top in self.tops.items():
            if not isinstance(top, Top | Function):
                raise TypeError(
                    f"'{name}' is a {type(top).__name__}, not one top. A layer with several tops"
                    " needs a name for each: n.data, n.label = layers.Data(ntop=2)."
                )
        return _build(list(self.tops.values()), {top: name for name, top in self.tops.items()})


class Layers:
    """`layers.ReLU(bottom, ...)` gives a layer's top, its several tops, or with none, itself."""

    def __getattr__(self, type_name: str) -> Callable[..., Any]:
        if type_name.startswith("__"):
            raise AttributeError(type_name)

        def layer(*bottoms: Top, **keywords: Any) -> Any:
            fn = Function(type_name, bottoms, keywords)
            return fn.tops[0] if fn.ntop == 1 else fn.tops or fn

        return layer


class Parameters:
    """The constants of each layer type's settings, as in `params.Pooling.MAX`."""

    def __getattr__(self, name: str) -> Any:
        return getattr(pb, f"{name}Parameter")


layers = Layers()
params = Parameters()


def to_proto(*tops: Top) -> Message:
    """The net that computes these tops, with names such as Convolution1."""
    return _build(list(tops), {})


def param_name_dict() -> dict[str, str]:
    """From a layer type to its settings' field, less "_param": InnerProduct to inner_product."""
    return dict(_settings_fields(caffe_pb2))


def assign_proto(proto: Message, name: str, val: Any) -> None:
    """Sets a field from Python values: a dict is a message, and a list or one value repeats."""
    fields = proto.DESCRIPTOR.fields_by_name
    if name not in fields:
        nearest = "".join(f" Did you mean {n}?" for n in difflib.get_close_matches(name, fields, 1))
        raise AttributeError(f"{proto.DESCRIPTOR.name} has no field {name}.{nearest}")
    current = getattr(proto, name)
    if hasattr(current, "extend"):
        for item in val if isinstance(val, list | tuple | range | np.ndarray) else [val]:
            if isinstance(item, dict):
                _assign_all(current.add(), item)
            else:
                current.append(item)
    elif isinstance(val, dict):
        _assign_all(current, val)
    else:
        setattr(proto, name, val)


def _assign_all(proto: Message, values: Mapping[str, Any]) -> None:
    for name, value in values.items():
        assign_proto(proto, name, value)


@cache
def _settings_fields(schema: ModuleType) -> dict[str, str]:
    # In reverse, so that where two fields have one type, the first wins.
    return {
        field.message_type.name.removesuffix("Parameter"): field.name.removesuffix("_param")
        for field in reversed(list(schema.LayerParameter.DESCRIPTOR.fields))
        if field.name.endswith("_param") and field.message_type
    }


def _build(wanted: list[Top | Function], names: dict[Top | Function, str]) -> Message:
    functions = list(_in_order(top.fn if isinstance(top, Top) else top for top in wanted))
    try:
        return _write_net(caffe_pb2, functions, dict(names))
    except (AttributeError, TypeError, ValueError):
        pass  # Perhaps a Pooling over three axes. A real mistake is raised again below.
    return _write_net(pb, functions, names)


def _in_order(roots: Iterable[Function]) -> Iterator[Function]:
    """Each layer after its inputs. A loop, since nets are deeper than Python's recursion limit."""
    done: set[Function] = set()
    stack = list(roots)[::-1]
    while stack:
        waiting = [top.fn for top in stack[-1].inputs if top.fn not in done]
        if waiting:
            stack += reversed(waiting)
        elif (fn := stack.pop()) not in done:
            done.add(fn)
            yield fn


def _write_net(
    schema: ModuleType, functions: list[Function], names: dict[Top | Function, str]
) -> Message:
    net = schema.NetParameter()
    counts: Counter[str] = Counter()
    top_names: dict[Function, list[str]] = {}

    def name_of(thing: Top | Function, type_name: str) -> str:
        if thing not in names:
            counts[type_name] += 1
            names[thing] = f"{type_name}{counts[type_name]}"
        return names[thing]

    for fn in functions:
        bottoms = [top_names[top.fn][top.n] for top in fn.inputs]
        top_names[fn] = bottoms if fn.in_place else [name_of(t, fn.type_name) for t in fn.tops]
        name = name_of(fn.tops[0] if fn.tops else fn, fn.type_name)
        layer = net.layer.add(name=name, type=fn.type_name, bottom=bottoms, top=top_names[fn])
        field = _settings_fields(schema).get(fn.type_name)
        settings = getattr(layer, f"{field}_param") if field else layer
        for key, value in fn.params.items():
            is_the_layers = key in layer.DESCRIPTOR.fields_by_name and (
                key.endswith("param") or key not in settings.DESCRIPTOR.fields_by_name
            )
            try:
                assign_proto(layer if is_the_layers else settings, key, value)
            except (AttributeError, TypeError, ValueError) as error:
                raise type(error)(f"Layer '{name}', {key}={value!r}: {error}") from None
    return net
