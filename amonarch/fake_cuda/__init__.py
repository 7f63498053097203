"""Handles that say `cuda` on a torch that has no GPU.

Torch's C++ cannot hold a `cuda` tensor there: autograd aborts the process. So to C++ such a handle
is on `meta:1`, the stand-in, while Python and the workers are told `cuda`. What torch would have
done for a CUDA tensor in C++, autocast and the choice of kernels, is done here.
"""
