"""Our own products on the tensor cores, for what NVIDIA's libraries lack.

They multiply bytes, keep float32's accuracy by splitting each number in two, gather a
convolution's windows as they load them, and end in any epilogue.
"""
