"""Classifies nodes with GraphSAGE. This is a PyG script, but for where the loader comes from.

The graph is made up: a node's features barely tell its class, but its neighbours mostly share it.
"""

import torch
from torch_geometric.data import Data
from torch_geometric.nn import GraphSAGE
from torch_geometric.utils import to_undirected

from graphmill.interop.pyg import NeighborLoader

NODES, CLASSES, FEATURES = 8_000, 5, 16

torch.manual_seed(0)
y = torch.arange(NODES) % CLASSES
source, target = torch.randint(NODES, (2, 8 * NODES))
target = torch.where(torch.rand(len(target)) < 0.7, target - y[target] + y[source], target)
x = torch.eye(CLASSES, FEATURES)[y] + 1.5 * torch.randn(NODES, FEATURES)
data = Data(x=x, y=y, edge_index=to_undirected(torch.stack([source, target])))
is_train = torch.rand(NODES) < 0.5

train = NeighborLoader(data, [10, 10], input_nodes=is_train, batch_size=256, shuffle=True)
test = NeighborLoader(data, [-1, -1], input_nodes=~is_train, batch_size=2048)
model = GraphSAGE(FEATURES, hidden_channels=32, num_layers=2, out_channels=CLASSES)
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)


def predict(batch):
    """The scores and classes of the input nodes, which come first in a batch."""
    return model(batch.x, batch.edge_index)[: batch.batch_size], batch.y[: batch.batch_size]


for epoch in range(1, 4):
    for batch in train:
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(*predict(batch)).backward()
        optimizer.step()
    with torch.no_grad():
        right = torch.cat([scores.argmax(1) == truth for scores, truth in map(predict, test)])
    print(f"epoch {epoch}: test accuracy {right.float().mean():.3f}")
