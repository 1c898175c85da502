"""Models on sparse, jagged and changing inputs. Each loop yields its losses."""

import functools
import runpy

import torch
import torch.nn.functional as F
from support import ROOT
from torch import nn


def _example(name, **options):
    return lambda *given: runpy.run_path(ROOT / "examples" / name)["train"](*given, **options)


def _fit(model, optimizer, loss_of, steps):
    for _ in range(steps):
        optimizer.zero_grad()
        loss = loss_of(model)
        loss.backward()
        optimizer.step()
        yield loss.detach()


def graph_batches(device, steps):
    """Graphs of 5 to 30 nodes, in batches of 16, through three kinds of PyTorch Geometric layer."""
    from torch_geometric import nn as geometric
    from torch_geometric.data import Batch, Data

    def graph():
        nodes = int(torch.randint(5, 31, ()))
        x = torch.randn(nodes, 8)
        edges = torch.randint(nodes, (2, int(torch.randint(nodes, 3 * nodes, ()))))
        return Data(x, edges, y=x[:, :3].mean(0).argmax()[None])

    def loss_of(model):
        batch = Batch.from_data_list([graph() for _ in range(16)]).to(device)
        x = batch.x
        for layer in model[:-1]:
            x = layer(x, batch.edge_index).tanh()
        return F.cross_entropy(model[-1](geometric.global_mean_pool(x, batch.batch)), batch.y)

    torch.manual_seed(0)
    layers = geometric.GCNConv(8, 16), geometric.SAGEConv(16, 16), geometric.GATConv(16, 8, 2)
    model = nn.ModuleList([*layers, nn.Linear(16, 3)]).to(device)
    return _fit(model, torch.optim.SGD(model.parameters(), 0.1), loss_of, steps)


class _JaggedBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.qkv, self.out = nn.LayerNorm(32), nn.Linear(32, 96), nn.Linear(32, 32)
        self.mlp = nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 32))

    def forward(self, x):
        heads = (
            y.contiguous().unflatten(-1, (4, 8)).transpose(1, 2)
            for y in self.qkv(self.norm(x)).chunk(3, -1)
        )
        x = x + self.out(F.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(-2))
        return x + self.mlp(x)


def jagged_transformer(device, steps):
    """Eight sequences of 4 to 60 tokens a step."""

    def loss_of(model):
        rows = [torch.randint(50, (int(length),)) for length in torch.randint(4, 61, (8,))]
        tokens = torch.nested.nested_tensor(rows, layout=torch.jagged).to(device)
        return F.cross_entropy(model(tokens).values(), (tokens.values() + 1) % 50)

    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(50, 32), _JaggedBlock(), _JaggedBlock(), nn.Linear(32, 50))
    return _fit(model.to(device), torch.optim.SGD(model.parameters(), 0.1), loss_of, steps)


def detector(kind):
    """A small backbone, on two pictures with one to five boxes each."""

    def train(device, steps):
        from torchvision.models import detection
        from torchvision.ops import MultiScaleRoIAlign

        # On the CPU, a detector's sampling draws from the default generator.
        draw = functools.partial(torch.rand, generator=torch.Generator().manual_seed(0))

        def picture():
            corners = 40 * draw(1 + int(5 * draw(())), 2)
            boxes = torch.cat([corners, corners + 8 + 16 * draw(corners.shape)], 1)
            image = draw(3, 64, 64) / 4
            for left, top, right, bottom in boxes.int():
                image[0, top:bottom, left:right] = 1
            labels = torch.ones(len(boxes), dtype=torch.long)
            return image.to(device), {"boxes": boxes.to(device), "labels": labels.to(device)}

        def loss_of(model):
            return sum(model(*map(list, zip(picture(), picture(), strict=True))).values())

        torch.manual_seed(0)
        backbone = nn.Sequential(nn.Conv2d(3, 32, 4, 4), nn.GELU(), nn.Conv2d(32, 32, 2, 2))
        backbone.out_channels = 32
        anchors = detection.anchor_utils.AnchorGenerator(((16,),), ((1.0,),))
        options = {"anchor_generator": anchors}
        if kind == "FasterRCNN":
            # Every anchor and proposal is sampled, since the device draws other numbers.
            options = {
                "rpn_anchor_generator": anchors,
                "box_roi_pool": MultiScaleRoIAlign(["0"], 2, 2),
                "box_positive_fraction": 0.5,
            }
        model = getattr(detection, kind)(backbone, 2, min_size=64, max_size=64, **options)
        # At twice this rate, FCOS with and without oneDNN is 2e-4 apart on the CPU itself.
        return _fit(model.to(device), torch.optim.SGD(model.parameters(), 5e-5), loss_of, steps)

    return train


TRAININGS = {
    "dlrm": _example("dlrm.py"),
    "gcn": _example("gcn.py"),
    "gcn-csr": _example("gcn.py", layout="csr"),
    "graph-batches": graph_batches,
    "jagged-transformer": jagged_transformer,
}
#: These need torchvision.
DETECTORS = {kind.lower(): detector(kind) for kind in ("FCOS", "RetinaNet", "FasterRCNN")}
#: These are known to build more programs than a training may.
MANY_PROGRAMS = {"retinanet", "fasterrcnn"}
