"""Each `.cl` file is a kernel's body. The module of its name supplies the macros that it lists."""
