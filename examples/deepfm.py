"""DeepFM (Guo et al., 2017) in torch, with its embeddings in a graphmill table.

    python examples/deepfm.py                       # on generated clicks
    python examples/deepfm.py train.tsv test.tsv    # on Criteo's text, which may be gzipped

The table needs no vocabulary and no size: any 64-bit key gets a row when it is first met. It also
steps its own rows during `backward()`. To clip, accumulate or schedule, add a `TableOptimizer`.
"""

import argparse

import numpy as np
import pyarrow as pa
import torch
from pyarrow import csv

import graphmill as gm
from graphmill.interop.torch import Embedding, EmbeddingBag

COUNTS, FIELDS = 13, 39


class DeepFM(torch.nn.Module):
    def __init__(self, fields: int, dim: int = 16, hidden: int = 64) -> None:
        super().__init__()
        # With more fields, more rows move the same logit, so each takes a smaller step. Epsilon
        # keeps a rare key's first steps in proportion to their gradients.
        rule = gm.Adagrad(0.8 / fields, epsilon=0.005)
        self.weights = EmbeddingBag(gm.EmbeddingTable(1, rule, initial_scale=0), mode="sum")
        self.vectors = Embedding(gm.EmbeddingTable(dim, rule, initial_scale=0.4 / fields))
        self.deep = torch.nn.Sequential(
            torch.nn.Linear(fields * dim, hidden), torch.nn.ReLU(), torch.nn.Linear(hidden, 1)
        )

    def forward(self, keys: torch.Tensor) -> torch.Tensor:
        vectors = self.vectors(keys)
        pairs = (vectors.sum(1).square() - vectors.square().sum(1)).sum(1) / 2
        return (self.weights(keys) + self.deep(vectors.flatten(1))).squeeze(1) + pairs


def read_criteo(path: str) -> tuple[np.ndarray, np.ndarray]:
    """Keys, with the field's number mixed into the high bits, and labels."""
    names = [str(column) for column in range(1 + FIELDS)]
    types = {name: pa.float64() if int(name) <= COUNTS else pa.string() for name in names}
    labels, *columns = csv.read_csv(
        path,
        csv.ReadOptions(column_names=names),
        csv.ParseOptions(delimiter="\t"),
        csv.ConvertOptions(column_types=types),
    ).columns
    keys = np.empty((len(labels), FIELDS), np.int64)
    for field, column in enumerate(columns):
        if field < COUNTS:
            counts = column.fill_null(-1).to_numpy().clip(-1)
            keys[:, field] = 2 * np.log2(counts + 2)
        else:
            coded = column.combine_chunks().dictionary_encode()
            keys[:, field] = gm.hash_keys(coded.dictionary)[coded.indices.to_numpy()]
    return keys ^ (np.arange(FIELDS) << 32), labels.to_numpy()


def generate(rows: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Users mostly click items of their own kind. The third field is noise."""
    random = np.random.default_rng(seed)
    values = random.integers(0, 60, (rows, 3))
    chance = np.where(values[:, 0] % 3 == values[:, 1] % 3, 0.9, 0.05)
    return values | (np.arange(3) << 32), random.random(rows) < chance


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("files", nargs="*", help="a training file and a test file")
    parser.add_argument("--epochs", type=int, default=2)
    arguments = parser.parse_args()
    if len(arguments.files) not in (0, 2):
        parser.error("give a training file and a test file, or neither")
    if arguments.files:
        train, test = map(read_criteo, arguments.files)
    else:
        train, test = generate(15_000, seed=0), generate(5000, seed=1)
    keys, labels = torch.tensor(train[0]), torch.tensor(train[1], dtype=torch.float32)
    test_keys, test_labels = torch.tensor(test[0]), torch.tensor(test[1], dtype=torch.float32)

    torch.manual_seed(0)
    model = DeepFM(keys.shape[1])
    optimizer = torch.optim.Adam(model.parameters(), 1e-3)
    log_loss = torch.nn.BCEWithLogitsLoss()
    for epoch in range(1, arguments.epochs + 1):
        model.train()
        for batch in torch.randperm(len(keys)).split(256):
            optimizer.zero_grad()
            log_loss(model(keys[batch]), labels[batch]).backward()
            optimizer.step()
        model.eval()
        with torch.no_grad():
            logits = torch.cat([model(batch) for batch in test_keys.split(8192)])
        misses, clicks = logits[test_labels == 0].sort().values, logits[test_labels == 1]
        auc = torch.searchsorted(misses, clicks).double().mean() / len(misses)
        print(
            f"epoch {epoch}: {len(model.vectors.table):,} rows, "
            f"test log loss {log_loss(logits, test_labels):.4f}, test AUC {auc:.4f}"
        )


if __name__ == "__main__":
    main()
