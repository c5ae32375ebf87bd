"""The settings of layer types that the schema does not know.

A layer of type "SoftShrink" may have a block `soft_shrink_param { ... }`. Its text is handed to
the layer, unparsed, in the field `custom_param`.
"""

import re
from dataclasses import dataclass, field

from google.protobuf import text_format

from recaffe.formats.caffe.schema import pb

_TOKEN = re.compile(r"""\#.*|"(?:[^"\\\n]|\\.)*"|'(?:[^'\\\n]|\\.)*'|[\w.+-]+|[^\s:]""")
# Of types that a custom layer may take over. Such a block is ours only if it fits the schema.
_REPLACEABLE = frozenset(
    {"interpolate_param", "layer_norm_param", "pad_param", "pixel_shuffle_param"}
    | {"center_loss_param", "margin_inner_product_param", "label_specific_add_param"}
    | {"flip_param", "crelu_param", "crop_center_param"}
)


@dataclass
class _Block:
    name: str
    start: int
    # The place of its first token inside the braces.
    first: int
    type: str = ""
    inner: list[tuple["_Block", int]] = field(default_factory=list)


def squashed(name: str) -> str:
    """A name in the form for comparing: SoftShrink, soft_shrink and softshrink_param are one."""
    return name.removesuffix("_param").replace("_", "").lower()


def quote_custom_blocks(text: str) -> str:
    """`text`, whose braces are balanced, with such blocks rewritten. Lines keep their numbers."""
    fields = set(pb.LayerParameter.DESCRIPTOR.fields_by_name) - _REPLACEABLE
    if fields.issuperset(re.findall(r"\b\w+_param\b", text)):
        return text
    known = set(map(squashed, fields))
    tokens = [token for token in _TOKEN.finditer(text) if not token[0].startswith("#")]
    stack, found = [_Block("", 0, 0)], []
    for index in range(1, len(tokens)):
        before, word = tokens[index - 1], tokens[index][0]
        if word in "{<":
            stack.append(_Block(before[0], before.start(), index + 1))
        elif word in "}>" and len(stack) > 1:
            block = stack.pop()
            if block.name.endswith("_param") and squashed(block.name) not in known:
                stack[-1].inner.append((block, index))
            if block.name == "layer":
                found += [pair for pair in block.inner if squashed(pair[0].name) == block.type]
        elif before[0] == "type":
            stack[-1].type = squashed(word[1:-1])

    pieces, done = [], 0
    for block, last in found:
        end = tokens[last].end()
        if block.name in _REPLACEABLE and _fits_the_schema(text[block.start : end]):
            continue
        inside = text[tokens[block.first - 1].end() : tokens[last].start()]
        bare = _TOKEN.sub(lambda token: "" if token[0][0] == "#" else token[0], inside)
        line = re.sub(r"\s*\n\s*", " ", bare).strip()
        quoted = line.replace("\\", "\\\\").replace('"', '\\"')
        breaks = "\n" * text.count("\n", block.start, end)
        pieces += [text[done : block.start], f'custom_param: "{quoted}"', breaks]
        done = end
    return "".join([*pieces, text[done:]])


def _fits_the_schema(block: str) -> bool:
    try:
        text_format.Parse(block, pb.LayerParameter())
    except text_format.ParseError:
        return False
    return True
