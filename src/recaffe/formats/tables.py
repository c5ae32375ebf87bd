"""Writing users' text into tables that a spreadsheet may open."""


def as_text(cell: str) -> str:
    """A CSV cell, with an apostrophe before whatever a spreadsheet would run as a formula."""
    return f"'{cell}" if cell.lstrip().startswith(("=", "+", "-", "@")) else cell
