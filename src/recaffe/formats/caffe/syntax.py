"""Explains mistakes in protobuf text: where they are, what they are and how to mend them."""

import difflib
import re
import unicodedata

from google.protobuf import text_format

from recaffe.errors import DefinitionError
from recaffe.formats.caffe.known_forks import fork_with_field
from recaffe.formats.caffe.schema import Message

MAX_NESTING = 64

_PIECE = re.compile(
    r"""(?P<comment>\#.*)
      | (?P<string>"(?:[^"\\\n]|\\.)*"|'(?:[^'\\\n]|\\.)*')
      | (?P<unclosed>["'].*)
      | (?P<open>[{<]) | (?P<close>[}>])
      | (?P<slashes>/[/*])
      | (?P<foreign>[^\t-\r -~])""",
    re.VERBOSE,
)
_ESCAPE = re.compile(
    r"""\\(?![4-7][0-7]{2})(?:[abfnrtv\\'"0-7]|x[0-9a-fA-F]|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8})"""
)
# Caffe itself writes the bytes of a Chinese name as runs of \344\270\255.
_PATH_ESCAPE = re.compile(r"""\\[\\'"]|(?:\\[23][0-7][0-7]){2,}""")
_PATH_FIELD = re.compile(
    r"\b(?:source|net|t(?:rain|est)_net|weights|snapshot_prefix|file_name|meanfile"
    r"|\w+_(?:file|folder|directory))\s*:\s*$"
)
_LOOK_ALIKES = {
    **dict.fromkeys("“”„‟「」『』″", '"'),
    **dict.fromkeys("‘’‚′", "'"),
    **dict.fromkeys("‐‑‒–—−", "-"),
    "。": ".",
    "、": ",",
    "【": "[",
    "】": "]",
}


def check_characters(text: str, origin: str) -> None:
    """Finds what protobuf's parser would misread, or report far from its cause."""
    opened: list[int] = []
    for piece in _PIECE.finditer(text):
        kind, start, problem = piece.lastgroup, piece.start(), None
        if kind == "open":
            opened.append(start)
            if len(opened) > MAX_NESTING:
                problem = f"braces are nested deeper than the limit of {MAX_NESTING}."
        elif kind == "close":
            if opened:
                opened.pop()
            else:
                problem = f"this {piece[0]} closes nothing. Remove it, or an extra one above."
        elif kind == "string":
            if "\\" in piece[0]:
                problem = _string_problem(piece[0], text[max(start - 80, 0) : start])
        elif kind == "unclosed":
            look_alike = re.search("[“”‘’＂＇]", piece[0])
            if look_alike:
                start, problem = start + look_alike.start(), _foreign_problem(look_alike[0])
            elif "\\" + piece[0][0] in piece[0]:
                problem = _windows_path(piece[0][: piece[0].rindex(piece[0][0]) + 1])
            else:
                problem = f"this string has no closing {piece[0][0]} on its line."
        elif kind == "slashes":
            problem = f"{piece[0]} does not start a comment here. Replace it with #."
        elif kind == "foreign":
            problem = _foreign_problem(piece[0])
        if problem:
            raise _error_at(text, origin, start, problem)
    if opened:
        problem = f"this {text[opened[-1]]} is never closed. A }} is missing, or the file is cut."
        raise _error_at(text, origin, opened[-1], problem)


def explain(
    error: text_format.ParseError, text: str, origin: str, message: Message
) -> DefinitionError:
    """Rewords an error that protobuf's parser raised while filling `message`."""
    pool = message.DESCRIPTOR.file.pool
    lines = text.split("\n")
    line, column = error.GetLine() or len(lines), error.GetColumn() or 1
    source = lines[line - 1]
    problem = re.sub(r"^\d+(:\d+)? : ", "", str(error)).removeprefix(f"'{source}': ")
    if found := re.match(r'Message type "(.+)" has no field named "(.+)"', problem):
        problem = _unknown_field(pool.FindMessageTypeByName(found[1]), found[2])
    elif found := re.match(r'Message type ".+" should not have multiple "(.+)" fields', problem):
        problem = f"`{found[1]}` is set twice in one block. Keep one."
        column = source.rfind(found[1], 0, column + len(found[1])) + 1 or column
    elif found := re.match(r'Enum type "(.+)" has no value (?:named|with number) (.+)\.', problem):
        problem = _unknown_value(pool.FindEnumTypeByName(found[1]), found[2])
    elif found := re.match(r"Expected string but found: '(.*)'", problem):
        problem = "text in quotes is expected here."
        if found[1].isupper() and "type" in source:
            problem += ' `layer` takes type: "Convolution"; only `layers` takes type: CONVOLUTION.'
    elif found := re.match(r"Couldn't parse (integer|float): (.*)", problem):
        number = "a whole number" if found[1] == "integer" else "a number"
        problem = f"{number} is expected here, not {found[2] or 'the end of the file'}."
    return _error(origin, line, column, source, problem)


def _string_problem(literal: str, before: str) -> str | None:
    is_path = _PATH_FIELD.search(before)
    if "\\" in (_PATH_ESCAPE if is_path else _ESCAPE).sub("", literal):
        if is_path:
            return _windows_path(literal)
        return "this string has an unknown escape. In a path, use forward slashes; else write \\\\."
    return None


def _windows_path(literal: str) -> str:
    mended = re.sub(r"\\+", "/", literal)
    return f"a backslash starts an escape, as \\t does. Use forward slashes in paths: {mended}"


def _foreign_problem(character: str) -> str:
    if unicodedata.category(character) == "Cc":
        return (
            f"the control character U+{ord(character):04X} is not text. Delete it, or check that"
            " this is a prototxt and not a binary file."
        )
    described = f"U+{ord(character):04X} {unicodedata.name(character, '')}".strip()
    plain = _LOOK_ALIKES.get(character, unicodedata.normalize("NFKC", character))
    if plain.isspace():
        return f"{described} is not allowed here. Replace it with a plain space."
    if plain.isascii():
        return f"{character} ({described}) is not allowed here. Replace it with {plain}"
    if not character.isprintable():
        return f"there is an invisible {described} here. Delete it."
    return f"{character} ({described}) may stand only inside quotes, or in a comment after #."


def _unknown_field(block: Message, name: str) -> str:
    if name[0].isdigit():
        return "a field's name is expected here. Write decimals as 0.5, and lists as [1, 2]."
    problem = f"{block.name} has no field `{name}`."
    if fork := fork_with_field(block.name, name):
        return f"{problem} The fork {fork} has it, and recaffe does not support it."
    messages = block.file.message_types_by_name
    for own, other, kinds in (
        ("NetParameter", "SolverParameter", "a solver, where a net is expected"),
        ("SolverParameter", "NetParameter", "a net, where a solver is expected"),
    ):
        if block.name == own and name in messages[other].fields_by_name:
            return f"{problem} This looks like {kinds}."
    if block.name == "LayerParameter" and name in ("blobs_lr", "weight_decay"):
        return f"{problem} Write param {{ lr_mult: ... decay_mult: ... }} for each blob."
    if name in ("layer", "layers"):
        return f"{problem} Is a }} missing above?"
    homes = [
        field.name
        for field in block.fields
        if field.message_type and name in field.message_type.fields_by_name
    ]
    if homes:
        return f"{problem} It belongs inside {' or '.join(homes[:4])}."
    nearest = difflib.get_close_matches(name.lower(), list(block.fields_by_name), 1)
    if nearest:
        return f"{problem} Did you mean `{nearest[0]}`?"
    return f"{problem} It may belong in another block, or to a fork that recaffe does not know."


def _unknown_value(enum: Message, value: str) -> str:
    names = list(enum.values_by_name)
    bare = value.strip("\"'")
    nearest = difflib.get_close_matches(bare.upper(), names, 1)
    advice = f"Did you mean {nearest[0]}" if nearest else f"Is it one of {', '.join(names)}"
    quotes = ", without quotes" if bare != value else ""
    return f"{value} is not a value of {enum.name}. {advice}{quotes}?"


def _error_at(text: str, origin: str, offset: int, problem: str) -> DefinitionError:
    start = text.rfind("\n", 0, offset) + 1
    source = text[start:].partition("\n")[0]
    return _error(origin, text.count("\n", 0, start) + 1, offset - start + 1, source, problem)


def _error(origin: str, line: int, column: int, source: str, problem: str) -> DefinitionError:
    first = max(column - 100, 0)
    shown = _printable(source[first : first + 160])
    before = shown[: column - 1 - first]
    indent = sum(1 + (unicodedata.east_asian_width(character) in "WF") for character in before)
    return DefinitionError(
        f"{origin}:{line}:{column}: {_printable(problem[:600])}\n    {shown}\n    {' ' * indent}^"
    )


def _printable(text: str) -> str:
    return "".join(c if c.isprintable() else " " if c.isspace() else "?" for c in text)
