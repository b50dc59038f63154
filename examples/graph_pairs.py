"""Thousands of pairs of PyTorch Geometric graphs go to two DDP ranks, which learn which of a pair is denser.

Plain PyTorch spends a file descriptor on each of their tensors, and its default collate refuses graphs.

    python examples/graph_pairs.py
"""

import torch
from torch import nn
from torch_geometric.data import Data
from torch_geometric.nn import GraphConv, global_mean_pool

import torchferry


def random_graph():
    nodes, edges = int(torch.randint(8, 16, ())), int(torch.randint(8, 64, ()))
    return Data(x=torch.ones(nodes, 1), edge_index=torch.randint(nodes, (2, edges)))


def random_pair():
    left, right = random_graph(), random_graph()
    return left, right, int(right.num_edges / right.num_nodes > left.num_edges / left.num_nodes)


class Ranker(nn.Module):
    def __init__(self):
        super().__init__()
        self.convolution, self.head = GraphConv(1, 8), nn.Linear(8, 1)

    def score(self, graphs):
        return self.head(global_mean_pool(self.convolution(graphs.x, graphs.edge_index).relu(), graphs.batch))

    def forward(self, left, right):
        return torch.cat([self.score(left), self.score(right)], dim=1)


def train(rank, model, pairs):
    torch.set_num_threads(1)
    network = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.Adam(network.parameters(), lr=0.05)
    loader = torchferry.DataLoader(pairs, batch_size=32, shuffle=True, num_workers=1, distributed=True)
    for left, right, denser in loader:
        optimizer.zero_grad()
        nn.functional.cross_entropy(network(left, right), denser).backward()
        optimizer.step()


def main():
    torch.manual_seed(0)
    model = Ranker()
    torchferry.spawn(train, args=(model, [random_pair() for _ in range(3000)]), nprocs=2, backend="gloo")
    left, right, denser = torchferry.collate([random_pair() for _ in range(500)])
    print(f"accuracy {(model(left, right).argmax(1) == denser).float().mean():.1%}")


if __name__ == "__main__":
    main()
