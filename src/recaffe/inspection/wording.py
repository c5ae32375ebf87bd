"""Figures and names as people read them."""

from __future__ import annotations

from collections.abc import Sequence

from recaffe.graph.ops import Shape
from recaffe.inspection.survey import Survey
from recaffe.net.plans.footprint import least_bytes


def shape_text(shape: Shape) -> str:
    return "×".join(map(str, shape)) or "scalar"


def count_text(count: float) -> str:
    return _scaled(count, 1000, ("", " K", " M", " G", " T"))


def bytes_text(count: float) -> str:
    return _scaled(count, 1024, (" B", " KiB", " MiB", " GiB", " TiB"))


def _scaled(count: float, base: int, units: Sequence[str]) -> str:
    power = 0
    while count >= 999.5 and power + 1 < len(units):
        count, power = count / base, power + 1
    return f"{count:.3g}{units[power]}"


def printable(text: str) -> str:
    """The text, with escapes for whatever a terminal would obey, or nobody could see."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def totals(survey: Survey) -> dict[str, str]:
    entries = survey.entries
    parameters = sum(entry.parameters for entry in entries)
    blobs = f"{bytes_text(sum(entry.blob_bytes for entry in entries))} if all are kept"
    if survey.layers:
        least = least_bytes(survey.layers, {}, keeps_all=False, backward=survey.training)
        blobs += f", at least {bytes_text(least)} to {'train' if survey.training else 'run'}"
    unknown = sum(not entry.wired for entry in entries)
    return {
        "Layers": f"{len(entries)}" + f", of which {unknown} are not counted below" * bool(unknown),
        "Parameters": f"{parameters:,} ({bytes_text(4 * parameters)})",
        "Multiply-adds": f"{count_text(sum(entry.multiply_adds for entry in entries))} a forward",
        "Blobs": blobs,
    }
