"""The self-check, and its report."""

from __future__ import annotations

import platform
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from importlib import metadata
from typing import TextIO

from recaffe import backends
from recaffe.backends.base import Backend, Options
from recaffe.codegen.target import host_target
from recaffe.cores import thread_count
from recaffe.errors import UsageError
from recaffe.version import __version__
from recaffe.workflows.self_check import nets, trials

# The largest relative error that each precision's rounding explains.
_TOLERANCES = {"float32": 1e-4, "tf32": 5e-3, "fp16": 1e-2, "bf16": 5e-2}


@dataclass
class SelfCheck:
    """What `self_check` found."""

    # By the name of what was tried: relative errors, times, and what went wrong.
    errors: dict[str, float] = field(default_factory=dict)
    milliseconds: dict[str, float] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)
    text: str = ""

    @property
    def passed(self) -> bool:
        return not self.failures


def self_check(
    device: str | None = None,
    *,
    precision: str = "float32",
    timings: bool = True,
    file: TextIO | None = None,
) -> SelfCheck:
    """Compare a device with the NumPy reference on a spread of layers, and time three nets.

    The report is written to `file` as it grows, so it shows where a driver crashed or hung.
    """
    options, backend = Options(precision), backends.select(device)
    if precision not in _TOLERANCES:
        raise UsageError(f"The self-check takes {', '.join(_TOLERANCES)}, but not {precision}.")
    backend.compiler(options)  # Refuses a precision that the device lacks.
    found, tolerance = SelfCheck(), _TOLERANCES[precision]

    def say(text: str) -> None:
        found.text += text
        if file:
            print(text, end="", file=file, flush=True)

    def compare(trial: nets.Trial) -> str:
        error = found.errors[trial.name] = trials.largest_error(trial, backend.name, options)
        if error > tolerance:
            raise ArithmeticError(f"the relative error is {error:.1e}")
        return f"{error:.1e}"

    def clock(trial: nets.Trial) -> str:
        found.milliseconds[trial.name] = trials.milliseconds(trial, backend.name, options)
        return f"{found.milliseconds[trial.name]:.2f}"

    def section(
        title: str, chosen: tuple[nets.Trial, ...], run: Callable[[nets.Trial], str]
    ) -> None:
        say(f"\n{title}\n")
        for trial in chosen:
            say(f"  {trial.name:32}")
            try:
                say(f"{run(trial)}\n")
            except Exception as error:  # Whatever a driver raises belongs in the report.
                found.failures[trial.name] = f"{type(error).__name__}: {error}"
                say(f"FAILED: {found.failures[trial.name]}\n")

    for label, value in [*_machine(backend), ("Precision", precision)]:
        say(f"{f'{label}:':34}{value}\n")
    section(f"Relative error against the reference, at most {tolerance:g}", nets.COMPARED, compare)
    if timings:
        section("Milliseconds a pass, untuned", nets.TIMED, clock)
    say("\nPassed.\n" if found.passed else f"\n{len(found.failures)} FAILED.\n")
    return found


def _machine(backend: Backend) -> Iterator[tuple[str, object]]:
    libraries = (f"{name} {metadata.version(name)}" for name in ("numpy", "llvmlite", "protobuf"))
    target = host_target()
    yield "recaffe", __version__
    yield "Python", f"{platform.python_version()}, {', '.join(libraries)}"
    yield "System", platform.platform()
    yield "Processor", f"{target.cpu} ({target.triple}), {thread_count()} thread(s)"
    yield "Device", backend.name
    yield from getattr(backend, "properties", dict)().items()
