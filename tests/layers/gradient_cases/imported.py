"""The layers that importing ONNX writes."""

from tests.support.layers import Case, spread

WIDE = [spread(2, 3, 2, 3) * 2]
MARGINS = "before: [0, 0, 1, 2] after: [0, 0, 0, 1]"

CASES = [
    Case("HardSigmoid", "", WIDE),
    Case("HardSwish", "", WIDE),
    Case("Erf"),
    Case("GELU"),
    Case("LayerNorm", "layer_norm_param { axis: 2 }"),
    Case("MatMul", "", [(2, 3, 4), (2, 4, 2)]),
    Case("Pad", f"pad_param {{ {MARGINS} value: 2 }}"),
    Case("Pad", f"pad_param {{ {MARGINS} mode: REFLECT }}"),
    Case("PixelShuffle", "pixel_shuffle_param { upscale_factor: 2 }", [(2, 8, 1, 3)]),
    Case("Interpolate", "interpolate_param { size: [3, 5] }"),
    Case("Interpolate", "interpolate_param { mode: CUBIC scale: [2, 1.5] }"),
]
