"""Compiling templates, keeping the machine code on disk, and loading it."""

from __future__ import annotations

import ctypes
import functools
import hashlib
import os
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import llvmlite

from recaffe import cache
from recaffe.codegen.builder import Builder
from recaffe.codegen.target import Target

Template = Callable[..., None]

_lock = threading.RLock()
if hasattr(os, "register_at_fork"):
    # A child must not inherit a compilation that is half done.
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
    )


class Kernel(NamedTuple):
    """A template, and the settings baked into its code. Their repr must tell them apart."""

    template: Template
    settings: tuple[Any, ...] = ()


class Loaded(NamedTuple):
    address: int
    argument_names: tuple[str, ...]


class Jit:
    def __init__(self, target: Target) -> None:
        from llvmlite import binding

        self.target = target
        self._loaded: dict[Kernel, Loaded] = {}
        with _lock:
            self._engine = binding.create_mcjit_compiler(
                binding.parse_assembly(""), _new_machine(target)
            )
        # Workers may still be running this code while the interpreter shuts down.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._engine))

    def load(self, kernel: Kernel) -> Loaded:
        return self._loaded.get(kernel) or self._load(kernel)

    def _load(self, kernel: Kernel) -> Loaded:
        from llvmlite import binding

        template = kernel.template
        source = _source_digest(), _file_digest(template.__code__.co_filename)
        key = f"{source} {self.target} {template.__qualname__} {kernel.settings}"
        symbol = f"{template.__name__}_{hashlib.sha256(key.encode()).hexdigest()[:16]}"
        with _lock:
            if kernel in self._loaded:
                return self._loaded[kernel]
            entry = cache.load("cpu", key)
            if entry is None:
                names, code = compile_kernel(kernel, self.target, symbol)
                entry = " ".join(names).encode() + b"\n" + code
                cache.store("cpu", key, entry)
            header, _, code = entry.partition(b"\n")
            self._engine.add_object_file(binding.ObjectFileRef.from_data(code))
            self._engine.finalize_object()
            address = self._engine.get_function_address(symbol)
            self._loaded[kernel] = Loaded(address, tuple(header.decode().split()))
        return self._loaded[kernel]


def compile_kernel(kernel: Kernel, target: Target, symbol: str) -> tuple[list[str], bytes]:
    """The names of the kernel's arguments, and an object file."""
    from llvmlite import binding

    builder = Builder(target)
    kernel.template(builder, *kernel.settings)
    machine = _machine(target)
    module = binding.parse_assembly(builder.module(symbol))
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    # The templates have already unrolled and vectorised, so a few passes do what -O2 would.
    passes = binding.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_instruction_combine_pass()
    passes.add_simplify_cfg_pass()
    passes.run(module, binding.create_pass_builder(machine, binding.PipelineTuningOptions()))
    return builder.argument_names, machine.emit_object(module)


def _new_machine(target: Target) -> Any:
    from llvmlite import binding

    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    binding.initialize_native_asmparser()
    return binding.Target.from_triple(target.triple).create_target_machine(
        cpu=target.cpu, features=target.features, opt=2, jit=True
    )


_machine = functools.cache(_new_machine)


@functools.cache
def _source_digest() -> str:
    package = Path(__file__).parent.parent
    folders = "codegen", "backends/cpu", "backends/convolution", "graph"
    paths = sorted(path for folder in folders for path in (package / folder).rglob("*.py"))
    digests = [_file_digest(str(path)) for path in paths]
    return hashlib.sha256(f"{llvmlite.__version__} {digests}".encode()).hexdigest()


@functools.cache
def _file_digest(path: str) -> str:
    return hashlib.sha256(Path(path).read_bytes()).hexdigest()
