"""The same jobs in torch's own operations, as one would write them without graphmill."""

import numpy as np

from benchmarks.gpu.figures import Figure, timed
from benchmarks.harness import verify


def sample(gpu, indptr, indices, seeds, fanout):
    """A batch's nodes and each hop's edges. It draws with replacement, which is less work."""
    torch, nodes, hops = gpu.torch, seeds, []
    for count in fanout:
        start = indptr[nodes]
        degrees = indptr[nodes + 1] - start
        (rows,) = degrees.nonzero(as_tuple=True)
        shares = gpu.empty((len(rows), count), np.float64).uniform_()
        found = indices[start[rows, None] + (shares * degrees[rows, None]).long()].view(-1)
        known = len(nodes)
        nodes, positions = torch.cat([nodes, found]).unique(return_inverse=True)
        hops.append(torch.stack([positions[known:], positions[rows].repeat_interleave(count)]))
    return nodes, hops


def adagrad_push(values, squares, rows, gradients, rate):
    """Row-wise Adagrad on a dense table, which needs no index."""
    distinct, inverse = rows.unique(return_inverse=True)
    sums = gradients.new_zeros(len(distinct), values.shape[1]).index_add_(0, inverse, gradients)
    squares.index_add_(0, distinct, sums.square().mean(1))
    values.index_add_(0, distinct, sums / (squares[distinct, None].sqrt() + 1e-8), alpha=-rate)


def sgd(gpu, title, unit, pairs, targets, link, per_unit=1):
    """Minibatch SGD on link(x . y) for pairs of rows of 128 floats; `per_unit` make a unit."""
    left, right = (gpu.upload(each, np.int64) for each in pairs)
    x, y = (gpu.empty((each.max() + 1, 128), np.float32).uniform_(-0.1, 0.1) for each in pairs)
    targets, errors = gpu.upload(targets, np.float32), []

    def step():
        inputs, outputs = x[left], y[right]
        error = (link((inputs * outputs).sum(1)) - targets)[:, None]
        x.index_add_(0, left, error * outputs, alpha=-1e-3)
        y.index_add_(0, right, error * inputs, alpha=-1e-3)
        errors.append(error)

    seconds = timed(gpu, step)
    verify(errors[-1].square().mean() < errors[0].square().mean(), "torch's error fell")
    return Figure(f"{title}, in torch", unit, len(targets) / per_unit, seconds)
