"""What the solvers of an m × m system share: `Primal` and `Nystrom`. Rows are streamed."""
