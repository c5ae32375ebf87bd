"""Labels and preparation in a prototxt's comments."""

import pytest

from recaffe import DefinitionError
from recaffe.formats.metadata import as_comments
from recaffe.formats.readers import read_model

NET = 'layer { name: "d" type: "Input" top: "d" }\n'
METADATA = {"size": 9, "mean": [1.5, 2, 3], "labels": ['a "b" #c', "猫\nlayer {", "\u2028"]}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_it_survives_any_names_and_any_editor(tmp_path, encoding, newline):
    path = tmp_path / "net.prototxt"
    path.write_text(
        as_comments(METADATA) + "# recaffe is: a comment\n" + NET, encoding, newline=newline
    )
    file = read_model(path)
    assert file.metadata == METADATA and len(file.definition.layer) == 1


@pytest.mark.parametrize("line", ["mean: 1, 2", "rgb: 1", "size: 2.5", 'labels: "cat"', "std: []"])
def test_a_mistake_names_its_line(tmp_path, line):
    (tmp_path / "net.prototxt").write_text(f"{NET}# recaffe {line}\n")
    with pytest.raises(DefinitionError, match=r"net\.prototxt:2: recaffe's \w+ must be"):
        read_model(tmp_path / "net.prototxt")
