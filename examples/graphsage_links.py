"""Predicts links with GraphSAGE, on graphmill's own samplers and feature store.

The graph is made up: links stay within a community, of which a node's features give a noisy hint.
"""

import numpy as np
import torch
from torch_geometric.nn import GraphSAGE

import graphmill as gm

NODES, COMMUNITIES, FEATURES = 4_000, 20, 32

torch.manual_seed(0)
rng = np.random.default_rng(0)
community = np.arange(NODES) % COMMUNITIES
source, target = rng.integers(NODES, size=(2, 6 * NODES))
target += community[source] - community[target]
links = rng.permutation(np.unique(np.sort([source, target], axis=0), axis=1), axis=1)
test, train = links[:, :2000], links[:, 2000:]
hints = rng.normal(size=(COMMUNITIES, FEATURES))[community]
features = gm.FeatureStore(np.float32(hints + 3 * rng.normal(size=hints.shape)) / 3)

graph = gm.Graph.from_edges(*train, directed=False, num_nodes=NODES)
# Hiding a batch's links keeps the model from learning to read the answer off its input.
sampler = gm.LinkSampler(gm.NeighborSampler(graph, [10, 5]), check_negatives=True, hide_links=True)
model = GraphSAGE(FEATURES, hidden_channels=32, num_layers=2)
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)


def predict(batch):
    """The score of each link and negative, and which of them are links."""
    batch = batch.to_torch()
    left, right = model(batch.features, batch.edge_index)[batch.link_index]
    return (left * right).sum(1), batch.link_label


for epoch in range(1, 3):
    for batch in sampler.batches(*train, batch_size=512, features=features):
        optimizer.zero_grad()
        torch.nn.functional.binary_cross_entropy_with_logits(*predict(batch)).backward()
        optimizer.step()
    with torch.no_grad():
        scores, labels = predict(next(sampler.batches(*test, batch_size=2000, features=features)))
    auc = (scores[labels == 1, None] > scores[labels == 0]).float().mean()
    print(f"epoch {epoch}: test AUC {auc:.3f}")
