"""Small host routines, written in the CPU back end's kernel language. They release the GIL."""

from __future__ import annotations

import ctypes
import functools
import hashlib
import inspect
from collections.abc import Callable
from pathlib import Path

from recaffe.codegen.builder import Builder
from recaffe.codegen.jit import Jit, Kernel, Template
from recaffe.codegen.target import host_target


@functools.cache
def _jit() -> Jit:
    return Jit(host_target())


@functools.cache
def routine(template: Template, parameters: int, *settings: object) -> Callable[..., None]:
    """`template(k, *parameters, *settings)`, compiled, as a function of its integer parameters."""

    def host_routine(k: Builder, *_key: object) -> None:
        template(k, *k.parameters(parameters), *settings)

    # The kernel cache watches only the back end's own source.
    source = hashlib.sha256(Path(inspect.getfile(template)).read_bytes()).hexdigest()
    loaded = _jit().load(Kernel(host_routine, (source, template.__name__, parameters, *settings)))
    signature = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * (1 + parameters))
    return functools.partial(signature(loaded.address), 0)
