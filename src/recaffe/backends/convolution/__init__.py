"""What the tuned back ends share in choosing how to compute a convolution."""
