"""Fusion across layers: a task takes one band of an image through several steps, in its cache.

`bands` finds the rows that each step must compute, `selection` decides which steps to chain, and
`lowering` makes the launch. A band is computed exactly as the whole image would be, bit for bit.
"""
