"""Living beside an installed OpenCV: its own `dnn`, its errors, and taking its place."""

from __future__ import annotations

import functools
import importlib
import inspect
import sys
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from recaffe.errors import RecaffeError

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")
_Class = TypeVar("_Class", bound=type)

# What `install` replaced in cv2, by name.
replaced: dict[str, Any] = {}


def native() -> Any:
    """OpenCV's own `dnn` module, or None."""
    try:
        module = replaced.get("dnn") or importlib.import_module("cv2.dnn")
    except ImportError:
        return None
    return None if module.__name__ == __package__ else module


def install() -> None:
    """Make `cv2.dnn`, and the likes of `cv2.dnn_DetectionModel`, recaffe's in this process.

    Whatever recaffe has no counterpart for stays OpenCV's.
    """
    cv2, ours = importlib.import_module("cv2"), sys.modules[str(__package__)]
    replaced.setdefault("dnn", native())
    classes = [name for name in ours.__all__ if inspect.isclass(getattr(ours, name))]
    for name in (*classes, "registerLayer", "unregisterLayer"):
        replaced.setdefault(f"dnn_{name}", getattr(cv2, f"dnn_{name}", None))
        setattr(cv2, f"dnn_{name}", getattr(ours, name))
    vars(cv2)["dnn"] = sys.modules["cv2.dnn"] = ours


def catchable(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Our errors from this function are `cv2.error`s too, in a program that has imported cv2."""

    @functools.wraps(function)
    def call(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        try:
            return function(*args, **kwargs)
        except RecaffeError as error:
            theirs = getattr(sys.modules.get("cv2"), "error", RecaffeError)
            if isinstance(error, theirs):
                raise
            ours: type = type(error)
            both = _joined(ours, theirs)(*error.args)
            vars(both).update(vars(error), msg=str(error), err=str(error))
            raise both.with_traceback(error.__traceback__) from error.__cause__

    return call


def catchable_methods(cls: _Class) -> _Class:
    for name, member in list(vars(cls).items()):
        if inspect.isfunction(member) and (name == "__init__" or not name.startswith("_")):
            setattr(cls, name, catchable(member))
    return cls


@functools.cache
def _joined(ours: type, theirs: type) -> type[RecaffeError]:
    # Another process cannot look this class up, so is sent our own.
    members = {"__module__": ours.__module__, "__reduce__": lambda self: (ours, self.args)}
    return type(ours.__name__, (ours, theirs), members)
