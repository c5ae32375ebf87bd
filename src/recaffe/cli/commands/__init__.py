"""recaffe's own commands, one module each."""
