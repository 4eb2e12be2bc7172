"""What the solvers of the n × n system B = S K S + λI share: `Cholesky`, `Eigen` and `ConjugateGradient`."""
