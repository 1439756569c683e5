"""Minibatches for graph neural networks: neighbours, links and features."""
