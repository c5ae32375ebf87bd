"""What the OpenCL and CUDA back ends share: C for every step but dense convolutions and products.

    launches = render.lower(step, Target(CUDA, units))   # in `PipelineCompiler.lower`
    source = CUDA.program(launches)                      # compile it, and find each by its name

Kernels take any strides, and are fastest when a step's operands share an order. Sizes and
constants are arguments, so a new shape seldom means new source. A back end owes them two things:
slots that start on a multiple of `kernel.ALIGNMENT` elements, and launches that run in order.
"""
