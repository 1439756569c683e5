"""The kernels of link prediction, against torch's autograd and NumPy."""

import numpy as np
import pytest

from graphmill.base.arrays import aligned_zeros, padded_width
from graphmill.kernels import cpu
from graphmill.links.cpu import new_scratch
from graphmill.links.methods import ScoreFunction
from graphmill.links.settings import METHODS

pytestmark = pytest.mark.kernels


@pytest.mark.parametrize("shape", [(6, 1, 16), (12, 37, 80), (48, 64, 208)])
@pytest.mark.parametrize("transposed", [False, True])
def test_products_equal_numpys(shape, transposed):
    random, (rows, depth, columns) = np.random.default_rng(0), shape
    left, right, out = (
        random.standard_normal(size, np.float32)
        for size in ((rows, depth), (depth, columns + 16), (rows, columns + 32))
    )
    expected = out.copy()
    expected[:, :columns] = left @ right[:, :columns] + transposed * out[:, :columns]
    given = (left.T.copy(), (1, rows)) if transposed else (left, (depth, 1))
    cpu.products.multiply(*given, right, shape, out, transposed)
    np.testing.assert_allclose(out, expected, atol=1e-4)


def torch_loss(torch, method, nodes, relations, batch, penalty):
    examples, weights, negatives, offsets = map(torch.from_numpy, batch)
    anchor, number, answer, is_rival = examples.long().T

    def numbers(x):
        is_complex = method in ("complex", "rotate")
        return torch.view_as_complex(x.reshape(*x.shape[:-1], -1, 2)) if is_complex else x

    own = numbers(relations)[number // 2]
    own = (own / own.abs() if method == "rotate" else own)[:, None]

    def score(others):
        ends = numbers(nodes)[anchor][:, None], numbers(nodes)[others]
        backwards = (number % 2 == 1)[:, None, None]
        source, target = torch.where(backwards, *ends[::-1]), torch.where(backwards, *ends)
        if method in ("complex", "distmult"):
            return (source * own * target.conj()).real.sum(-1)
        apart = (source + own if method == "transe" else source * own) - target
        return -(apart * apart.conj()).real.sum(-1) / 2

    drawn = negatives.long().expand(len(anchor), -1)
    is_scored = (drawn == answer[:, None]) | (drawn == anchor[:, None])
    itself = score(anchor[:, None]).masked_fill(
        ((is_rival == 0) | (anchor == answer))[:, None], -np.inf
    )
    scores = torch.hstack(
        [score(answer[:, None]), itself, (score(drawn) + offsets).masked_fill(is_scored, -np.inf)]
    )
    losses = -scores.log_softmax(1)[:, 0]
    cubes = sum((numbers(nodes)[end].abs() ** 3).sum(-1) for end in (anchor, answer))
    cubes += (own[:, 0].abs() ** 3).sum(-1) * (method in ("complex", "distmult"))
    return (weights * losses).sum(), (weights * (losses + penalty * cubes)).sum()


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(("dim", "count", "drawn"), [(10, 7, 5), (82, 48, 70), (16, 130, 16)])
def test_gradients_equal_autograds(method, dim, count, drawn):
    torch = pytest.importorskip("torch")
    random, width, padded = np.random.default_rng(0), padded_width(dim), padded_width(drawn)
    rows, relations = aligned_zeros((300, 2 * width)), aligned_zeros((5, 2 * width))
    # With such sums of squares, Adagrad's step at the rate 1e6 is the gradient itself.
    for matrix in (rows, relations):
        matrix[:, :dim], matrix[:, width:] = random.normal(0, dim**-0.35, (len(matrix), dim)), 1e12
    if method == "rotate":
        relations[:, :dim] = ScoreFunction(method).start_relations(0, 5, dim)
    examples = random.integers([20, 10, 20, 2], size=(count, 4), dtype=np.int32)
    if count > cpu.links.TILE:  # a later tile would see an earlier one's steps
        examples[:, ::2] = random.permutation(300)[: 2 * count].reshape(-1, 2)
    weights = random.uniform(0.5, 2, count).astype(np.float32)
    negatives = random.integers(30, size=(1, padded), dtype=np.int32)
    offsets = np.where(np.arange(padded) < drawn, 0.7, -np.inf).astype(np.float32)
    before = [
        torch.tensor(x[:, :dim], dtype=torch.float64, requires_grad=True) for x in (rows, relations)
    ]
    loss, penalised = torch_loss(
        torch, method, *before, (examples, weights, negatives, offsets), 0.03
    )
    penalised.backward()

    given = examples, weights, count, negatives, offsets, np.float32(1e6), np.float32(0.03)
    found = cpu.links.trainer(method)(rows, relations, *given, *new_scratch(width, padded, 5))
    assert found == pytest.approx(loss.item(), rel=1e-4)
    expected = [(x - x.grad).detach().numpy() for x in before]
    if method == "rotate":
        expected[1] /= abs(expected[1].view(complex)).repeat(2, axis=1)
    for matrix, values, start in zip((rows, relations), expected, before, strict=True):
        assert start.grad.abs().max() > 0.1
        np.testing.assert_allclose(matrix[:, :dim], values, atol=2e-4)
        assert not matrix[:, dim:width].any()
