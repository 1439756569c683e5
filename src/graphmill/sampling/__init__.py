"""Neighbour sampling: minibatches for graph neural networks, on CPUs, GPUs and many ranks."""
