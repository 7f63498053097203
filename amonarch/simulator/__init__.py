"""Time and memory for the same commands that workers take.

A *task* is one timed piece of work, and a workload is all the tasks of a program. No clock is read,
so a simulation gives the same figures each time. A *cohort* is the ranks that are timed as one.

A collective starts when its last member has come. An all-reduce on n ranks pays 2(n - 1) latencies,
and on CUDA a copy if it is not in place. A send takes a latency and its bytes' time for each
receiver. A tensor's memory counts once, however many views and borrows it has, until each stream
that held it has come to its delete. `save` writes no file, but the same simulator can `load` it.

`recording/` turns commands into tasks, `model/` times them, `reports/` presents them, and
`calibration/` measures a real mesh.
"""
