"""Finding the kernel: a search among sums, products and changes of base kernels."""

from kernax.structure.finder import Candidate, SearchResult, search

__all__ = ["Candidate", "SearchResult", "search"]
