"""PyG graphs come back whole, and a gathered batch is Batch.from_data_list's down to its private tables."""

import pickle

import numpy as np
import pytest
import torch
from collate.equality import assert_same
from hypothesis import given, settings
from hypothesis import strategies as st

from torchferry import DataLoader, PackedDataset, TorchferryWarning
from torchferry._collate.gathering import batch_gatherer

pyg = pytest.importorskip("torch_geometric")
pytestmark = pytest.mark.frameworks
Batch, Data, HeteroData = pyg.data.Batch, pyg.data.Data, pyg.data.HeteroData


class Bipartite(Data):
    def __init__(self, left, **attributes):
        super().__init__(left=left, **attributes)
        self.version = "one"

    def __inc__(self, key, value, *args, **kwargs):
        if key == "edge_index":
            return torch.tensor([[len(self.left)], [len(self.x)]])
        return self.clusters if key in {"cluster", "root"} else super().__inc__(key, value, *args, **kwargs)

    def __cat_dim__(self, key, value, *args, **kwargs):
        return {"summary": None, "series": 1}.get(key, super().__cat_dim__(key, value, *args, **kwargs))


def edges(nodes, count=None, dtype=torch.int64):
    return torch.randint(max(nodes, 1), (2, 2 * nodes if count is None else count), dtype=dtype)


def molecule(nodes):
    return Data(torch.rand(nodes, 3), edges(nodes), y=torch.rand(()), name=f"m{nodes}", weight=0.1, tags=["a"] * nodes)


def counted(nodes):
    face, batch = torch.randint(9, (3, nodes)), torch.arange(nodes + 1)
    return Data(edge_index=edges(nodes, dtype=torch.int32), num_nodes=nodes, face=face, sub_batch=batch, root_index=1)


def nodeless(nodes):
    return Data(y=torch.rand(nodes).bfloat16(), flag=nodes > 1, array=np.ones(nodes), ptr=torch.ones(1))


def bipartite(nodes):
    return Bipartite(
        torch.rand(nodes + 2),
        x=torch.rand(nodes, 2),
        edge_index=edges(nodes, dtype=torch.int32),
        clusters=nodes % 3,
        cluster=torch.zeros(nodes, dtype=torch.int64),
        root=torch.tensor(0),
        summary=torch.rand(4),
        series=torch.rand(2, nodes, 3),
        ends_index=edges(nodes, 3),
    )


def heterogeneous(nodes):
    graph = HeteroData()
    graph["author", "writes", "paper"].edge_index = edges(nodes)
    graph["paper"].x, graph["author"].num_nodes, graph.label = torch.rand(nodes, 2), nodes + 1, nodes
    graph["venue"].name = "none"
    return graph


def nested(nodes):
    return Data(torch.rand(nodes), views=[torch.rand(nodes)] * 2, more={"node_index": edges(nodes)}, at=np.float64(1))


def irregular(nodes):
    return Data(torch.ones(nodes, dtype=[torch.float32, torch.int64][nodes % 2]), float_index=torch.rand(nodes))


def opaque(nodes):
    graph = Data(torch.rand(nodes), pyg.EdgeIndex(edges(nodes)))
    if nodes % 2:
        graph._private = nodes
    return graph


VECTORISED = [molecule, counted, nodeless, bipartite, heterogeneous]
sizes = st.lists(st.integers(0, 4), min_size=1, max_size=5)


@pytest.mark.parametrize("make", [*VECTORISED, nested, irregular, opaque])
@settings(max_examples=15)
@given(sizes=sizes)
def test_samples_and_batches(make, sizes):
    graphs = [make(size) for size in sizes]
    packed, order = PackedDataset(graphs), [*reversed(range(len(sizes))), 0]
    assert_same(list(packed), graphs)
    assert_same(batch_gatherer(packed)(order), Batch.from_data_list([graphs[index] for index in order]))


@pytest.mark.parametrize("make", VECTORISED)
def test_batches_from_a_file_are_cut_without_pyg(make, tmp_path, monkeypatch):
    pairs = [(make(size), make(size + 100), 0.5) for size in range(6)]
    PackedDataset(pairs).save(tmp_path / "pairs")
    wanted = [Batch.from_data_list([pair[side] for pair in pairs]) for side in (0, 1)]
    monkeypatch.delattr(Batch, "from_data_list")
    gather = batch_gatherer(PackedDataset.open(tmp_path / "pairs"))
    gather([0, 1])[0]["scribble"] = 1
    assert_same(gather(range(6))[:2], wanted)


@pytest.mark.parametrize("make", [molecule, counted])
def test_a_batch_comes_apart_and_travels(make):
    graphs = [make(size) for size in (3, 1, 2)]
    batch = pickle.loads(pickle.dumps(batch_gatherer(PackedDataset(graphs))([0, 1, 2])))
    assert_same(batch.to_data_list(), Batch.from_data_list(graphs).to_data_list())


def test_an_increment_is_asked_of_the_value_with_its_new_axis():
    class Stacked(Data):
        def __cat_dim__(self, key, value, *args, **kwargs):
            return None

        def __inc__(self, key, value, *args, **kwargs):
            return value.numel() + value.ndim

    graphs = [Stacked(row=torch.arange(3), point=torch.tensor(1), num_nodes=2) for _ in range(3)]
    assert_same(batch_gatherer(PackedDataset(graphs))([0, 1, 2]), Batch.from_data_list(graphs))


def test_pygs_loader():
    pairs = [(molecule(size), heterogeneous(size)) for size in range(1, 6)]
    assert_same(*(list(pyg.loader.DataLoader(source, batch_size=2)) for source in (PackedDataset(pairs), pairs)))


def test_graphs_that_do_not_fit_are_named():
    gather = batch_gatherer(PackedDataset([{"graph": Data(torch.rand(2, width))} for width in (3, 3, 4)]))
    with pytest.raises(RuntimeError, match=r"\['graph'\].x has shape \[2, 3\] in dataset\[1\], but shape \[2, 4\]"):
        gather([1, 2])


def test_packing_does_not_change_a_graph():
    graph = HeteroData(a__to__b={"edge_index": edges(2)})
    assert PackedDataset([graph])[0].node_types == graph.node_types == []


def test_rules_that_changed_after_packing_are_followed():
    class ByConstant(Data):
        step = 1

        def __inc__(self, key, value, *args, **kwargs):
            return self.step

    class ByCode(Data):
        def __inc__(self, key, value, *args, **kwargs):
            return 1

    graphs = [[cls(ids=torch.tensor([at]), num_nodes=1) for at in range(20)] for cls in (ByConstant, ByCode)]
    packed = [PackedDataset(each) for each in graphs]
    ByConstant.step = 5
    ByCode.__inc__ = lambda self, key, value, *args: 1 + (int(value) == 15)
    for dataset, each in zip(packed, graphs, strict=True):
        with pytest.warns(TorchferryWarning, match="other batching rules"):
            assert_same(batch_gatherer(dataset)(range(20)), Batch.from_data_list(each))


@pytest.mark.parametrize("workers", [0, 1])
def test_our_loader_gives_pygs_batches(workers):
    pairs = [(molecule(size), heterogeneous(size)) for size in (3, 1, 20_000, 2, 4)]
    loader = DataLoader(PackedDataset(pairs), batch_size=2, num_workers=workers)
    assert_same(list(loader), list(pyg.loader.DataLoader(pairs, batch_size=2)))
