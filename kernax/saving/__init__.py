"""Saving to one safetensors file, and loading without running anything that the file names."""

from kernax.saving.file import FileFormatError, load, save

__all__ = ["FileFormatError", "load", "save"]
