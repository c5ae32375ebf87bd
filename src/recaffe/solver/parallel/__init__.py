"""Data-parallel training: processes that average their gradients, through MPI or NCCL."""
