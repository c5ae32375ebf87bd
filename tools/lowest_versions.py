"""Prints a pip constraint for each lower bound that recaffe declares, pinning it to that bound."""

from importlib import metadata

from packaging.requirements import Requirement

requirements = map(Requirement, metadata.requires("recaffe") or [])
pins = {
    f"{requirement.name}=={bound.version}"
    for requirement in requirements
    for bound in requirement.specifier
    if bound.operator == ">="
}
print(*sorted(pins), sep="\n")
