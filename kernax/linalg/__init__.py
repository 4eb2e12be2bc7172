"""Tiled matrices: build, factor, solve, invert, multiply, and pull a gradient back. Knows no kernel by name."""
