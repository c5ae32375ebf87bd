"""What a survey knows of one layer."""

from __future__ import annotations

from dataclasses import dataclass, field

from recaffe.formats.caffe.schema import Message
from recaffe.graph.cost import flops
from recaffe.graph.ops import Shape
from recaffe.graph.tensor import Node
from recaffe.net.wiring.wired_layer import WiredLayer


@dataclass(eq=False)
class Entry:
    """One layer, as the user wrote it."""

    index: int
    definition: Message
    # For each bottom, the layer and the top that it comes from.
    sources: list[tuple[Entry, int] | None]
    # The rest is known only if the layer could be set up.
    wired: WiredLayer | None = None
    shapes: list[Shape] = field(default_factory=list)
    nodes: list[Node] = field(default_factory=list)
    # What it adds to the net: shared weights and work in place count once.
    parameters: int = 0
    blob_bytes: int = 0
    # Whether its weights came from a file.
    is_trained: bool = False
    # If it was not checked, the failed layer that it depends on.
    blocked_by: Entry | None = None

    @property
    def name(self) -> str:
        return str(self.definition.name)

    @property
    def key(self) -> str:
        """What kernels call it: its name, with a number if an earlier layer has that too."""
        return self.wired.name if self.wired else f"\0{self.index}"

    @property
    def multiply_adds(self) -> int:
        return sum(
            flops(node.op, [x.shape for x in node.inputs], node.outputs[0].shape) // 2
            for node in self.nodes
        )
