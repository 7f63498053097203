"""Random programs, run on real workers and compared with a model.

Each program runs on four CPU workers three times: with its `@block` functions eager, coalesced and
compiled. After each statement, the values, the refusals, and the line and rank of a failure must
match the model's, though a replay may fail more. A program must end within 30 s, and leave no
tensor on any worker. Autograd, random ops, process groups and GPUs are not covered.

`make soak ARGS=FILE` runs one saved program. Add `--low-thresholds` if an odd-numbered job found
it. Once it passes, put it in `kept/`, which `make test` runs.
"""
