"""The Python state that a body reads: found while it runs, and checked before each replay.

A *footprint* is the variables that one run read and wrote, and a *guard* is one that it read, with
its value. A *count* is a whole number that a body only adds to, and a *log* is a list to which it
only appends `None` or `1`. A body that assigns a new local tensor, array, iterator or closure runs
eagerly. So does every body outside CPython 3.11 to 3.14. After a `breakpoint()` in the body, the
rest of that run cannot be followed, so its recording is used only once.

C code is not followed, so a C function is judged by its arguments:

- Given containers, arrays or tensors, it reads all of their contents and nothing else.
- Given only numbers and strings, it is asked again before each replay if its name starts with
  `get`, `is` or `current_`, as `torch.get_num_threads` does. Any other such function makes the body
  run eagerly, unless it is Python's, numpy's or torch's.
- Given an object whose state is hidden in C, it makes the body run eagerly.

A body that fills a cache, or sets a flag and puts it back, is replayed once the cache is full. A
number or a time that goes straight into a printed message makes no new recording.
"""
