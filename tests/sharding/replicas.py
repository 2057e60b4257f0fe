"""Each rank also trains the whole model on the joined batch, and compares its part with that."""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor

import torch_lookup_ops as tlo

ROWS, DIM = 23, 4
# Weight decay and momentum move any row that is wrongly counted as looked up.
OPTIMIZERS = {
    "SGD": lambda params: tlo.optim.SGD(params, lr=0.1, momentum=0.9, weight_decay=0.1),
    "Adagrad": lambda params: tlo.optim.Adagrad(params, lr=0.1, weight_decay=0.1),
    "RowwiseAdagrad": lambda params: tlo.optim.RowwiseAdagrad(params, lr=0.1, weight_decay=0.1),
    "AdamW": lambda params: tlo.optim.AdamW(params, lr=0.1, weight_decay=0.1),
}


def run_seeded(function, arguments):
    torch.manual_seed(0)
    function(**arguments)


def whole(tensor):
    return tensor.detach().full_tensor() if isinstance(tensor, DTensor) else tensor.detach()


def batches(step, rows=ROWS, length=None):
    """Every rank's ids. Their numbers differ, and in some steps a rank has none."""
    generator = torch.Generator().manual_seed(step)
    shapes = [((step + 2 * rank + 3) % 5,) for rank in range(dist.get_world_size())]
    extra = () if length is None else (length,)
    return [torch.randint(rows, shape + extra, generator=generator) for shape in shapes]


def own(per_rank):
    return per_rank[dist.get_rank()]


class Model(nn.Module):
    def __init__(self, table):
        super().__init__()
        self.table = table
        self.head = nn.Linear(DIM, 3, dtype=table.weight.dtype)

    def forward(self, ids):
        return self.head(self.table(ids)).sin().sum()


def sharded_and_plain(rows=ROWS, dtype=torch.float64):
    model = Model(tlo.distributed.ShardedEmbedding(rows, DIM, dtype=dtype))
    return model, copy_weights(
        model, Model(tlo.nn.Embedding(rows, DIM, dtype=dtype, grad_layout="rows"))
    )


def copy_weights(model, reference):
    reference.load_state_dict({name: whole(value) for name, value in model.state_dict().items()})
    return reference


def joined_backward(reference, per_rank):
    (sum(map(reference, per_rank)) / len(per_rank)).backward()


def assert_same_weights(model, reference, **tolerance):
    for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True):
        torch.testing.assert_close(whole(ours), theirs.detach(), **tolerance)


def train_both(model, reference, name="AdamW", draw=batches, steps=4, set_to_none=True):
    optimizers = [OPTIMIZERS[name](each.parameters()) for each in (model, reference)]
    for step in range(steps):
        model(own(draw(step))).backward()
        joined_backward(reference, draw(step))
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad(set_to_none)
    assert_same_weights(model, reference)
    return optimizers
