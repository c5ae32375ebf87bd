"""Tables of figures, as Markdown."""

from __future__ import annotations

import math
import statistics
from dataclasses import dataclass, field

Row = dict[str, float | None]


@dataclass
class Table:
    """`rows[row][column]`; a figure that was not measured is absent or None."""

    title: str
    columns: list[str]
    rows: dict[str, Row] = field(default_factory=dict)
    digits: int = 3

    def with_summary(self) -> Table:
        """Adds the geometric mean and the lowest of each column that has no gap."""
        means: Row = {}
        lowest: Row = {}
        for column in self.columns:
            values = [value for row in self.rows.values() if (value := row.get(column))]
            if values and len(values) == len(self.rows):
                means[column], lowest[column] = statistics.geometric_mean(values), min(values)
        return Table(
            self.title, self.columns, self.rows | {"Geometric mean": means, "Lowest": lowest}
        )

    def markdown(self) -> str:
        lines = [["", *self.columns], ["---", *["---:"] * len(self.columns)]]
        for name, row in self.rows.items():
            lines.append(
                [name, *(_figure(row.get(column), self.digits) for column in self.columns)]
            )
        return f"### {self.title}\n\n" + "".join(f"| {' | '.join(line)} |\n" for line in lines)


def _figure(value: float | None, digits: int) -> str:
    """At least so many significant digits, and no exponent."""
    if value is None:
        return "-"
    return f"{value:,.{max(0, digits - 1 - math.floor(math.log10(value))) if value else 0}f}"


def ratio(numerator: float | None, denominator: float | None) -> float | None:
    return numerator / denominator if numerator and denominator else None


def megabytes(count: int | None) -> float | None:
    return ratio(count, 1e6)
