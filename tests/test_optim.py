import copy
import io

import pytest
import torch
from torch.testing import assert_close

import torch_lookup_ops as tlo

pytestmark = pytest.mark.usefixtures("backend")

SETTINGS = [
    ("SGD", {}),
    ("SGD", {"momentum": 0.9, "dampening": 0.3, "weight_decay": 0.1}),
    ("SGD", {"momentum": 0.8, "nesterov": True, "maximize": True}),
    ("Adagrad", {}),
    (
        "Adagrad",
        {"lr_decay": 0.1, "weight_decay": 0.1, "initial_accumulator_value": 0.5, "maximize": True},
    ),
    ("AdamW", {}),
    ("AdamW", {"betas": (0.5, 0.6), "amsgrad": True, "weight_decay": 0.3, "maximize": True}),
]
NAMES = ["SGD", "Adagrad", "RowwiseAdagrad", "AdamW"]


def make(name, parameters, **options):
    return getattr(tlo.optim, name)(
        parameters, **({"momentum": 0.9} if name == "SGD" else {}) | options
    )


def train(optimizer, table, steps, layout="rows", seed=0):
    for step in range(steps):
        generator = torch.Generator(table.device).manual_seed(seed + step)
        ids = torch.randint(len(table), (len(table) // 2, 3), generator=generator)
        optimizer.zero_grad()
        tlo.embedding_bag(
            table, ids, reduce="sum", grad_layout=layout
        ).float().sin().sum().backward()
        optimizer.step()


@pytest.mark.parametrize(
    "layout, shape, dtype, transposed",
    [
        ("rows", (30, 37), torch.float64, False),
        ("coo", (30, 2, 3), torch.float32, False),
        ("rows", (30,), torch.float64, False),
        ("rows", (30, 5), torch.complex128, True),
    ],
)
@pytest.mark.parametrize("name, options", SETTINGS)
def test_looked_up_rows_get_the_dense_update_and_others_none(
    name, options, layout, shape, dtype, transposed
):
    start = torch.randn(shape, dtype=dtype)
    table = torch.nn.Parameter(start.t().contiguous().t() if transposed else start.clone())
    stock = torch.nn.Parameter(start)
    ours = getattr(tlo.optim, name)([table], lr=0.1, **options)
    theirs = getattr(torch.optim, name)([stock], lr=0.1, **options)
    for _ in range(5):
        ids, upstream = torch.randint(25, (12,)), torch.randn(12, *shape[1:], dtype=dtype)
        upstream[0] = 0
        table.grad = stock.grad = None
        tlo.embedding_lookup(table, ids, grad_layout=layout).backward(upstream)
        stock[ids].backward(upstream)
        before = copy.deepcopy(theirs.state[stock]) | {"weight": stock.detach().clone()}
        ours.step()
        theirs.step()
        others = ~torch.isin(torch.arange(30), ids)
        for key, value in (theirs.state[stock] | {"weight": stock.detach()}).items():
            if key != "step":
                value[others] = before[key][others] if key in before else 0
        assert_close(table, stock)
        assert_close(ours.state[table], theirs.state[stock], check_device=False)


@pytest.mark.parametrize("extra", [{}, {"foreach": True}, {"fused": True}])
@pytest.mark.parametrize("name, options", SETTINGS)
def test_dense_parameters_groups_and_schedulers_match_torch_exactly(name, options, extra):
    model, results = torch.nn.Linear(4, 3), []
    for library in (tlo, torch):
        twin = copy.deepcopy(model)
        groups = [{"params": [twin.weight]}, {"params": [twin.bias], "lr": 0.3}]
        optimizer = getattr(library.optim, name)(groups, lr=0.1, **options, **extra)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
        for _ in range(3):
            optimizer.zero_grad()
            twin(torch.ones(4)).square().sum().backward()
            optimizer.step()
            scheduler.step()
        results.append(twin.state_dict())
    assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize("layout", ["dense", "rows", "coo"])
def test_rowwise_adagrad_follows_its_formula(layout):
    table, bias = (
        torch.nn.Parameter(torch.randn(s, dtype=torch.float64)) for s in [(9, 3, 7), (4,)]
    )
    optimizer = tlo.optim.RowwiseAdagrad([table, bias], lr=0.1, weight_decay=0.2, eps=1e-3)
    weights, squares = table.detach().clone(), torch.zeros(9, dtype=torch.float64)
    for _ in range(3):
        ids, upstream = torch.randint(9, (6,)), torch.randn(6, 3, 7, dtype=torch.float64)
        optimizer.zero_grad()
        tlo.embedding_lookup(table, ids, grad_layout=layout).backward(upstream)
        bias.sum().backward()
        optimizer.step()
        gradient = (0.2 * weights).index_add(0, ids, upstream)
        for row in range(9) if layout == "dense" else ids.unique():
            squares[row] += gradient[row].square().mean()
            weights[row] -= 0.1 * gradient[row] / (squares[row].sqrt() + 1e-3)
    assert_close((table.detach(), optimizer.state[table]["sum"]), (weights, squares))
    assert optimizer.state[bias]["sum"].shape == (4,)


@pytest.mark.parametrize(
    "then",
    [
        lambda g: g,
        lambda g: g / 2 + g * 0.5,
        lambda g: g.double().clamp(-9, 9).float(),
        lambda g: g.clone().zero_().add_(g),
    ],
)
@pytest.mark.parametrize("how", ["filled", "tied"])
def test_which_rows_move_once_a_row_grad_is_dense(how, then):
    table = torch.nn.Parameter(torch.ones(4, 2))
    tlo.embedding_lookup(table, torch.tensor([1]), grad_layout="rows").sum().backward()
    if how == "filled":
        table.grad.copy_(torch.tensor([[0.0, 0], [1, 1], [0, 1], [0, 0]]))
    else:
        table[2, 1].backward()
    table.grad = then(table.grad)
    tlo.optim.SGD([table], lr=0.5, weight_decay=1).step()
    untouched = [1, 1] if how == "filled" else [0.5, 0.5]
    assert table.tolist() == [untouched, [0, 0], [0.5, 0], untouched]


@pytest.mark.parametrize("layout", ["dense", "rows"])
@pytest.mark.parametrize(
    "dtype, start, lr",
    [(torch.bfloat16, 1, 1e-3), (torch.float16, 1, 1e-4), (torch.float16, 2**-18, 1e-8)],
)
def test_small_steps_add_up_in_half_precision(dtype, start, lr, layout):
    table = torch.nn.Parameter(torch.full((8, 515), start, dtype=dtype))
    optimizer = tlo.optim.SGD([table], lr=lr)
    tlo.embedding_lookup(table, torch.arange(8), grad_layout=layout).sum().backward()
    for _ in range(50):
        optimizer.step()
    assert (start - table.double().mean().item()) / (50 * lr) == pytest.approx(1, abs=0.03)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_rounding_keeps_values_that_need_none(dtype):
    every = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)
    parameter = torch.nn.Parameter(every.clone())
    parameter.grad = torch.zeros_like(every)
    tlo.optim.SGD([parameter]).step()
    assert_close(parameter.detach(), every, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("shape", [(), (5,), (5, 3)])
@pytest.mark.parametrize("name", NAMES)
def test_half_precision_has_float32_state_and_survives_zero_gradients(name, shape):
    parameter = torch.nn.Parameter(torch.ones(shape, dtype=torch.float16))
    optimizer = make(name, [parameter])
    parameter.grad = torch.zeros_like(parameter)
    optimizer.step()
    assert parameter.isfinite().all()
    assert {v.dtype for v in optimizer.state[parameter].values() if torch.is_tensor(v)} == {
        torch.float32
    }


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", NAMES)
def test_resuming_is_bit_exact(name, dtype):
    table = torch.nn.Parameter(torch.randn(12, 5).to(dtype))
    optimizer = make(name, [table], lr=0.05)
    train(optimizer, table, 2)
    file = io.BytesIO()
    torch.save((table.detach(), optimizer.state_dict()), file)
    train(optimizer, table, 2, seed=2)

    torch.manual_seed(77)
    file.seek(0)
    weights, state = torch.load(file, weights_only=True)
    resumed = torch.nn.Parameter(weights)
    second = make(name, [resumed])
    second.load_state_dict(state)
    train(second, resumed, 2, seed=2)
    assert torch.equal(resumed, table)
    assert_close(second.state[resumed], optimizer.state[table], rtol=0, atol=0)


@pytest.mark.parametrize("name", ["SGD", "Adagrad", "AdamW"])
def test_a_checkpoint_of_torchs_optimizer_loads(name):
    table = torch.nn.Parameter(torch.randn(12, 5))
    stock = getattr(torch.optim, name)([table], **({"momentum": 0.9} if name == "SGD" else {}))
    train(stock, table, 2, "dense")
    twin = copy.deepcopy(table)
    ours = make(name, [twin])
    ours.load_state_dict(copy.deepcopy(stock.state_dict()))
    train(stock, table, 1, "dense")
    train(ours, twin, 1, "dense")
    assert torch.equal(twin, table)


@pytest.mark.large
@pytest.mark.parametrize("name", NAMES)
def test_same_bits_under_a_seed_at_any_thread_count(name, threads):
    start, results = torch.randn(9000, 24).bfloat16(), []
    for seed, count in [(1, 1), (1, 5), (2, 1)]:
        torch.manual_seed(seed)
        threads(count)
        table = torch.nn.Parameter(start.clone())
        train(make(name, [table], lr=0.01), table, 2)
        results.append(table)
    assert torch.equal(results[0], results[1]) and not torch.equal(results[0], results[2])


@pytest.mark.parametrize(
    "name, options",
    [
        ("SGD", {"lr": -1}),
        ("SGD", {"momentum": torch.nan}),
        ("SGD", {"nesterov": True, "dampening": 0.1}),
        ("Adagrad", {"eps": -1}),
        ("RowwiseAdagrad", {"lr": torch.inf}),
        ("AdamW", {"betas": (0.9, 1)}),
        ("AdamW", {"betas": 0.9}),
        ("Adagrad", {"foreach": True, "fused": True}),
    ],
)
def test_bad_settings_are_named_and_change_nothing(name, options):
    tables = [torch.nn.Parameter(torch.ones(4, 2)) for _ in range(2)]
    with pytest.raises(ValueError, match=next(iter(options))):
        make(name, tables, **options)
    optimizer = make(name, [{"params": [table]} for table in tables])
    for table in tables:
        tlo.embedding_lookup(table, torch.tensor([1]), grad_layout="rows").sum().backward()
    optimizer.param_groups[1].update(options)
    with pytest.raises(ValueError, match=next(iter(options))):
        optimizer.step()
    assert all((table == 1).all() for table in tables) and not optimizer.state


@pytest.mark.parametrize("lr", ["1e-3", None, torch.ones(2, device="cpu")])
def test_a_setting_that_is_no_number_is_named(lr):
    with pytest.raises(TypeError, match="lr is"):
        tlo.optim.SGD([torch.nn.Parameter(torch.ones(2))], lr=lr)


@pytest.mark.parametrize(
    "options, dtype",
    [
        ({"fused": True}, torch.complex64),
        ({"capturable": True}, torch.float32),
        ({"foreach": True, "lr": torch.tensor(0.1)}, torch.float32),
    ],
)
def test_a_step_that_torch_refuses_moves_no_table_either(options, dtype):
    table = torch.nn.Parameter(torch.ones(4, 2))
    bias = torch.nn.Parameter(torch.ones(2, dtype=dtype, device="cpu"))
    tlo.embedding_lookup(table, torch.tensor([1]), grad_layout="rows").sum().backward()
    bias.grad = torch.ones_like(bias)
    optimizer = tlo.optim.AdamW([table, bias], **options)
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        optimizer.step()
    assert (table == 1).all() and not optimizer.state


@pytest.mark.parametrize("shape", [(1, 2), (4, 3)])
def test_a_gradient_from_before_a_table_was_resized_is_refused(shape):
    tables = [torch.nn.Parameter(torch.ones(4, 2)) for _ in range(2)]
    for table in tables:
        tlo.embedding_lookup(table, torch.tensor([1]), grad_layout="rows").sum().backward()
    tables[1].data = torch.ones(shape)
    optimizer = tlo.optim.AdamW(tables)
    with pytest.raises(ValueError, match=r"gradient has shape \[4, 2\]"):
        optimizer.step()
    assert all((table == 1).all() for table in tables) and not optimizer.state


def test_a_schedule_may_end_a_rounding_error_below_zero():
    table = torch.nn.Parameter(torch.ones(4, 2))
    optimizer = tlo.optim.SGD([table], lr=-5e-18)  # As LinearLR(end_factor=0) can leave it.
    train(optimizer, table, 1)
    assert (table == 1).all()


@pytest.mark.parametrize("layout", ["dense", "rows"])
@pytest.mark.parametrize("grad_dtype", [torch.float64, torch.bfloat16])
def test_a_gradient_dtype_of_its_own(grad_dtype, layout):
    table = torch.nn.Parameter(torch.ones(3, 2))
    table.grad_dtype = grad_dtype
    tlo.embedding_lookup(table, torch.tensor([1]), grad_layout=layout).sum().backward()
    tlo.optim.AdamW([table], lr=0.25, weight_decay=0).step()
    assert_close(table[:, 0], torch.tensor([1, 0.75, 1]))


@pytest.mark.parametrize(
    "theirs, ours, options",
    [
        ("SGD", "SGD", {"momentum": 0.9}),
        ("Adagrad", "Adagrad", {}),
        ("SparseAdam", "AdamW", {"eps": 1e-20}),
    ],
)
@pytest.mark.filterwarnings("ignore:Sparse invariant checks")
def test_a_checkpoint_of_torchs_sparse_training_loads(theirs, ours, options):
    def step(optimizer, table):
        optimizer.zero_grad()
        torch.nn.functional.embedding(
            torch.tensor([1, 3]), table, sparse=True
        ).sin().sum().backward()
        optimizer.step()

    table = torch.nn.Parameter(torch.randn(5, 2))
    stock = getattr(torch.optim, theirs)([table], lr=0.1, **options)
    step(stock, table)
    twin = copy.deepcopy(table)
    optimizer = getattr(tlo.optim, ours)([twin], weight_decay=0)
    optimizer.load_state_dict(copy.deepcopy(stock.state_dict()))
    step(stock, table)
    step(optimizer, twin)
    assert_close(twin, table)


def test_loaded_state_takes_its_parameters_strides():
    saved = torch.nn.Parameter(torch.zeros(4, 3))
    saved.grad = torch.randn(4, 3)
    first = tlo.optim.SGD([saved], lr=1, momentum=0.5, fused=True)
    first.step()
    table = torch.nn.Parameter(torch.zeros(3, 4).t())
    table.grad = torch.zeros_like(table)
    second = tlo.optim.SGD([table])
    second.load_state_dict(first.state_dict())
    second.step()
    assert_close(table.detach(), -0.5 * saved.grad)


def test_adamw_refuses_a_mean_without_its_squares():
    table = torch.nn.Parameter(torch.ones(4, 2))
    table.grad = torch.ones(4, 2)
    adamax, adamw = torch.optim.Adamax([table]), tlo.optim.AdamW([table])
    adamax.step()
    with pytest.raises(ValueError, match="no 'exp_avg_sq', so another kind of optimizer"):
        adamw.load_state_dict(adamax.state_dict())
    assert not adamw.state


def test_state_of_another_optimizer_is_refused():
    table = torch.nn.Parameter(torch.ones(4, 2))
    other, optimizer = tlo.optim.Adagrad([table]), tlo.optim.RowwiseAdagrad([table])
    train(other, table, 1)
    adamw = tlo.optim.AdamW([table])
    with pytest.raises(ValueError, match="another kind of optimizer"):
        adamw.load_state_dict(other.state_dict())
    assert not adamw.state and "betas" in adamw.param_groups[0]
    optimizer.load_state_dict(other.state_dict())
    with pytest.raises(ValueError, match="state 'sum'"):
        optimizer.step()


def test_a_step_is_seen_by_autograd():
    table = torch.nn.Parameter(torch.ones(4, 2))
    stale = table.square().sum()
    train(tlo.optim.SGD([table]), table, 1)
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        stale.backward()
