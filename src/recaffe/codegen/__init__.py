"""Writing machine code for the host in Python, through LLVM. The CPU's kernels are built on it."""
