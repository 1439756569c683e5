"""CUDA kernels, as .cu files, and their launcher. `device.get_device("cuda:0")` is the way in.

Importing this package, or any module of it, needs neither torch nor a GPU.
"""
