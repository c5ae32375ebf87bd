"""Prints a pip constraint for each lower bound of the given wheel, pinning it to that bound."""

import sys
from importlib import metadata

from packaging.requirements import Requirement

(wheel,) = metadata.distributions(path=sys.argv[1:])
requirements = map(Requirement, wheel.requires or [])
pins = {
    f"{requirement.name}=={bound.version}"
    for requirement in requirements
    for bound in requirement.specifier
    if bound.operator == ">="
}
print(*sorted(pins), sep="\n")
