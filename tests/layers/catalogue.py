"""The tables of docs/layers.md. To bring them up to date: python -m tests.layers.catalogue"""

import inspect
import re

from recaffe.layers import layer_types
from recaffe.layers.base import MANY
from tests.support.references import CHECKOUT

PAGE = CHECKOUT / "docs" / "layers.md"
MARK = "<!-- `python -m tests.layers.catalogue` writes the rest, from docstrings. -->\n"
BVLC = set(
    re.findall(
        r"\w+",
        """AbsVal Accuracy ArgMax BatchNorm BatchReindex Bias BNLL Clip Concat ContrastiveLoss
        Convolution Crop Data Deconvolution Dropout DummyData Eltwise ELU Embed EuclideanLoss Exp
        Filter Flatten HDF5Data HDF5Output HingeLoss Im2col ImageData InfogainLoss InnerProduct
        Input Log LRN LSTM LSTMUnit MemoryData MultinomialLogisticLoss MVN Parameter Pooling Power
        PReLU Python Reduction ReLU Reshape RNN Scale Sigmoid SigmoidCrossEntropyLoss Silence Slice
        Softmax SoftmaxWithLoss Split SPP Swish TanH Threshold Tile WindowData""",
    )
)


def shipped():
    """The registry, without what tests have added to it."""
    return {
        name: layer
        for name, layer in layer_types().items()
        if layer.__module__.startswith("recaffe.layers.") and "<locals>" not in layer.__qualname__
    }


def _count(least, most):
    return str(least) if least == most else f"{least}+" if most == MANY else f"{least}-{most}"


def _table(layers):
    names = {}
    for name in sorted(layers, key=str.lower):
        names.setdefault(layers[name], []).append(name)
    rows = ["| Type | Bottoms | Tops | Computes |", "|---|---|---|---|"]
    for layer, aliases in names.items():
        text = " ".join(inspect.getdoc(layer).split())
        # Formulas are not markup. What is between backticks stays as it is.
        text = re.sub(r"`[^`]*`|([*_<\[])", lambda m: f"\\{m[1]}" if m[1] else m[0], text)
        counts = _count(*layer.bottom_count), _count(*layer.top_count)
        cells = ", ".join(aliases), *counts, text.replace("|", "\\|")
        rows.append(f"| {' | '.join(cells)} |")
    return "\n".join(rows) + "\n"


def page():
    prose, layers = PAGE.read_text("utf-8").partition(MARK)[0], shipped()
    ours = _table({name: layers[name] for name in BVLC})
    forks = _table({name: layers[name] for name in layers.keys() - BVLC})
    return f"{prose}{MARK}\n## BVLC's layers\n\n{ours}\n## The forks' layers\n\n{forks}"


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8", newline="\n")
