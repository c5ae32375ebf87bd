"""Cases for the finite-difference check. Every module here has a list of CASES."""

import importlib
import pkgutil


def all_cases():
    names = [f"{__name__}.{module.name}" for module in pkgutil.iter_modules(__path__)]
    return [case for name in names for case in importlib.import_module(name).CASES]
