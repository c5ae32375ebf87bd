"""Finding a layer's class, which a module or an installed package may provide."""

from __future__ import annotations

import importlib
import logging
import os
import sys
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

from recaffe.errors import DefinitionError
from recaffe.formats.caffe.custom_blocks import squashed
from recaffe.formats.caffe.schema import Message, pb
from recaffe.layers import is_known, layer_class
from recaffe.layers.base import REPLACEABLE, Layer
from recaffe.layers.detection.proposals import PythonProposal

if TYPE_CHECKING:
    from importlib.metadata import EntryPoints

log = logging.getLogger(__name__)


def entry_points() -> EntryPoints:
    """Each is named for a layer type, and loading it registers that type."""
    from importlib import metadata  # slow, and most nets never need it

    return metadata.entry_points(group="recaffe.layers")


def class_of(definition: Message, folder: Path | None) -> type[Layer]:
    """`folder` is that of the definition's file."""
    kind = definition.type
    if not is_known(kind) or kind in REPLACEABLE:
        if definition.python_param.module:
            import_beside(definition.python_param.module, folder)
        else:
            for entry in entry_points().select(name=kind):
                entry.load()
    found = layer_class(kind)
    settings = definition.python_param
    if (kind, settings.module, settings.layer) == ("Python", "rpn.proposal_layer", "ProposalLayer"):
        try:
            import_beside(settings.module, folder)
        except (DefinitionError, ImportError, SyntaxError) as error:
            log.warning("Using the built-in proposal layer, since importing failed: %s.", error)
            found = PythonProposal
    if definition.HasField("custom_param"):
        from recaffe.layers.custom import Custom

        if not issubclass(found, Custom):
            raise DefinitionError(_unknown_block(kind))
    return found


def _unknown_block(kind: str) -> str:
    for block in pb.LayerParameter.DESCRIPTOR.fields:
        if block.message_type and squashed(block.name) == squashed(kind):
            known = ", ".join(block.message_type.fields_by_name)
            return f"{block.name} has a wrong name or value in it; its settings are {known}"
    return f"{kind} has no block of settings by its own name; remove it"


def import_beside(name: str, folder: Path | None) -> ModuleType:
    """A module from Python's path, or else the working directory, or else `folder`."""
    if name.startswith("."):
        raise DefinitionError(f"python_param's module is a name such as my_layers, not {name!r}")
    folders = dict.fromkeys([os.getcwd(), os.path.abspath(folder or ".")])
    added = [place for place in folders if place not in sys.path]
    sys.path.extend(added)
    importlib.invalidate_caches()
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise
        raise DefinitionError(
            f"there is no module {name!r} on Python's path, in the working directory or beside "
            "the definition; add its folder to PYTHONPATH"
        ) from None
    finally:
        for place in added:
            sys.path.remove(place)
