"""The layers of YOLO's forks, and SegNet's unpooling."""

from tests.support.layers import Case

MASK = [[[[0, 3], [13, 10]]]]

CASES = [
    Case("Mish"),
    Case("Reorg", "reorg_param { stride: 2 }", [(1, 4, 2, 4)]),
    Case("Reorg", "reorg_param { stride: 2 reverse: true }", [(1, 8, 1, 3)]),
    Case("Upsample", "upsample_param { scale: 2 }", [(2, 2, 2, 3)]),
    Case("Upsample", "upsample_param { upsample_h: 3 upsample_w: 7 }", [(1, 2, 2, 3)]),
    Case("Upsample", "", [(1, 1, 2, 2), MASK]),
]
