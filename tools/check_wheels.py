"""Checks that installing recaffe needs no compiler, on each platform and Python that it supports.

pip takes a package's newest release even if that has no wheel. So the releases that it would take
must be the same as those it would take if it were allowed only wheels. Nothing is installed.
"""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from uv import find_uv_bin

PROJECT = Path(__file__).parent.parent / "pyproject.toml"
PYTHONS = "3.10", "3.11", "3.12", "3.13", "3.14"
# Where a Python is left out, llvmlite has no wheel for it.
PLATFORMS = {
    "x86_64-manylinux_2_28": PYTHONS,
    "aarch64-manylinux_2_28": PYTHONS,
    "x86_64-apple-darwin": PYTHONS[:-1],
    "aarch64-apple-darwin": PYTHONS,
    "x86_64-pc-windows-msvc": PYTHONS,
    "aarch64-pc-windows-msvc": PYTHONS[-1:],
}


def resolve(platform: str, python: str, *options: str) -> subprocess.CompletedProcess[str]:
    command = find_uv_bin(), "pip", "compile", "--quiet", "--no-header", "--no-annotate", PROJECT
    target = "--python-platform", platform, "--python-version", python
    return subprocess.run([*command, *target, *options], capture_output=True, text=True)


def obstacle(platform: str, python: str, *options: str) -> str:
    """What stands in the way of an install from wheels, or nothing."""
    wheels = resolve(platform, python, "--only-binary=:all:", *options)
    newest = wheels if wheels.returncode else resolve(platform, python, *options)
    if newest.returncode:
        return " ".join(newest.stderr.split())
    built = sorted(set(newest.stdout.split()) - set(wheels.stdout.split()))
    return f"pip would compile {', '.join(built)}" if built else ""


def main(extras: list[str]) -> int:
    targets = [(platform, python) for platform in PLATFORMS for python in PLATFORMS[platform]]
    options = [f"--extra={extra}" for extra in extras]
    with ThreadPoolExecutor(8) as pool:
        found = list(pool.map(lambda target: obstacle(*target, *options), targets))
    for (platform, python), text in zip(targets, found, strict=True):
        print(f"{platform:25} {python}  {text or 'wheels'}")
    return int(any(found))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
