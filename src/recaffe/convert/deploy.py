"""Writing the deploy definition of a training definition."""

from __future__ import annotations

from collections.abc import Sequence

from recaffe.formats.atomic import atomic_file, protect_inputs
from recaffe.formats.files import PathLike
from recaffe.runtime.deploy import deploy_definition
from recaffe.runtime.nets import open_model, open_net


def deploy(
    model: PathLike,
    output: PathLike | None = None,
    *,
    shape: Sequence[int] | None = None,
    batch: int = 1,
    level: int | None = None,
    stages: Sequence[str] = (),
) -> str:
    """Return the text of the definition that predicts, and write it to any `output`.

    `shape` is that of one item of the first input, which is otherwise read from the data.
    """
    file = open_model(model, level, stages)
    file = file.with_definition(deploy_definition(file, tuple(shape) if shape else None, batch))
    open_net(file, device="reference")  # Refuses what would not build.
    text = file.as_prototxt()
    if output is not None:
        protect_inputs([model], output)
        with atomic_file(output) as staged:
            staged.write_text(text, encoding="utf-8")
    return text
