from tests.support.layers import Case

CASES = [
    Case(
        "DarknetShortcut",
        "eltwise_param { coeff: [0.5, 2, 1] }",
        [(2, 2, 2, 2), (2, 1, 4, 4), (2, 3, 1, 1)],
    ),
    Case(
        "DarknetLocal",
        "convolution_param { num_output: 2 kernel_size: 2 stride: 2 pad: 1 }",
        [(2, 2, 2, 3)],
    ),
]
