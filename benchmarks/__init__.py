"""Time kernax beside its peers, and judge the times against the project's targets.

    pip install -e ".[bench]"                                # the peers; any that is absent is listed as missing
    python -m benchmarks --data FOLDER                       # every CPU target
    python -m benchmarks core -k "fit-*" --libraries kernax  # a few cases, against the peers' saved times
    python -m benchmarks width                               # every kernel, solver and objective; worst ratios first
    python -m benchmarks growth                              # time and memory at ten times the rows
    python -m benchmarks gpu --device gpu --data FOLDER      # stops after ten minutes
    python -m benchmarks gpu --small                         # the same code at toy sizes, on the CPU

Each library runs each case in a process of its own, because idle BLAS, OpenMP and XLA threads slow one another.
Answers are compared first: a case whose answers differ gets no ratio. The table then gives

    cold    seconds from starting Python to the first answer: imports, set-up and the first call
    first   the first call, compilation included
    warm    the median of the later calls; a slow call is repeated once or not at all
    memory  the peak above the idle process, sampled every 20 ms, without mapped files or child processes;
            on a GPU, the peak on the card
    floor   the job's arithmetic at the matrix-product rate measured in the same run

A time written ">t" is a lower bound: that call was stopped, at the case's timeout or because another peer had already
finished in under half the time. A target's margin is 1 where it is just met, and larger is better.

Results are merged into a JSON file in results/ after every case, with a table and one plot a suite beside it. Without
--data, a case that names a data set gets generated data of the same shape, and the files' names say so.

To add a case, add a line to suites.py or width.py. To add a library, add a file to libraries/ and name it in LIBRARIES.
"""
