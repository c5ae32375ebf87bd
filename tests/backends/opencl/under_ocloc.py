"""Compile the benchmark nets' kernels with Intel's offline compiler, and fail if one spills.

    make opencl-spills [ARGS="--gpus gen9 --nets lenet"]

It needs `ocloc`, from Debian's intel-opencl-icd, and no GPU. Each distinct kernel is compiled
once, and the verdict is kept in the kernel cache.
"""

import argparse
import functools
import logging
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import yaml

from benchmarks import nets
from recaffe import cache
from recaffe.backends.gpu.dialect import OPENCL
from tests.backends.opencl import profiles

# A profile's name, and ocloc's for its chip.
CHIPS = {"gen9": "kbl", "xe": "tgllp", "arc": "acm-g11"}
KERNELS_A_PROGRAM = 30


def compile_program(source, chip):
    """Each kernel's bytes of memory for what did not fit in registers: spills, and arrays."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernels.cl").write_text(source, "utf-8")
        command = ["ocloc", "compile", "-file", "kernels.cl", "-device", chip, "--format", "zebin"]
        options = ["-options", "-cl-std=CL1.2 -w", "-output", "out", "-output_no_suffix"]
        done = subprocess.run([*command, *options], cwd=folder, capture_output=True, text=True)
        if done.returncode:
            sys.exit(f"ocloc failed for {chip}:\n{(done.stdout + done.stderr)[:4000]}")
        binary = next(path for path in Path(folder).glob("out*") if path.suffix != ".spv")
        section = [binary, "--dump-section", ".ze_info=info", "-I", "elf64-little"]
        subprocess.run(["objcopy", *section], cwd=folder, check=True)
        kernels = yaml.load(Path(folder, "info").read_bytes(), yaml.CSafeLoader)["kernels"]
    return {
        kernel["name"]: sum(x["size"] for x in kernel.get("per_thread_memory_buffers", ()))
        for kernel in kernels
    }


@functools.cache
def compiler_version():
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(["ocloc", "query", "OCL_DRIVER_VERSION"], cwd=folder, capture_output=True)
        return Path(folder, "OCL_DRIVER_VERSION").read_text("ascii").strip("\0")


def scratch_bytes(gpu, launches):
    prologue = profiles.PROFILES[gpu].hardware.prologue
    prefix = f"{compiler_version()} {CHIPS[gpu]} {prologue}{OPENCL.program([])}"
    found = {launch.name: cache.load("ocloc", prefix + launch.name) for launch in launches}
    missing = [launch for launch in launches if found[launch.name] is None]
    for first in range(0, len(missing), KERNELS_A_PROGRAM):
        source = prologue + OPENCL.program(missing[first : first + KERNELS_A_PROGRAM])
        for name, size in compile_program(source, CHIPS[gpu]).items():
            found[name] = str(size).encode()
            cache.store("ocloc", prefix + name, found[name])
    return {launch.name: int(found[launch.name]) for launch in launches}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--gpus", nargs="+", choices=CHIPS, default=list(CHIPS))
    parser.add_argument("--nets", nargs="+", choices=nets.NAMES, default=nets.NAMES)
    parser.add_argument("--uses", nargs="+", choices=profiles.USES, default=list(profiles.USES))
    flags = parser.parse_args()
    if not shutil.which("ocloc"):
        return "There is no ocloc. On Debian: apt-get install intel-opencl-icd"
    logging.disable()
    spilling = 0
    for gpu in flags.gpus:
        for use in profiles.uses(profiles.PROFILES[gpu], flags.uses):
            launches, users = {}, {}
            for name in flags.nets:
                for step in profiles.plan(profiles.PROFILES[gpu], name, use).steps:
                    for launch in step.launches:
                        launches[launch.name] = launch
                        users.setdefault(
                            launch.name, f"{name} {step.origins[:1]} {step.description}"
                        )
            sizes = scratch_bytes(gpu, list(launches.values()))
            spills = {name: size for name, size in sizes.items() if size}
            print(f"{gpu}, {use}: {len(spills)} of {len(sizes)} kernels spill", flush=True)
            for name, size in spills.items():
                print(f"  {name}: {size} bytes, in {users[name]}", flush=True)
            spilling += len(spills)
    return 1 if spilling else 0


if __name__ == "__main__":
    sys.exit(main())
