"""Looking at a net without training it: its sizes, its mistakes and its picture."""
