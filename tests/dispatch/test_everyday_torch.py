"""What training code does with modules, autograd and tensors, against local torch."""

import copy
import io

import numpy
import pytest
import torch
import torch.nn.functional as F
from support import assert_same
from torch import nn
from torch.distributed.tensor import DTensor
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset
from torch.utils.flop_counter import FlopCounterMode
from twins import assert_matches_local, gradients

import amonarch

either_way = pytest.mark.parametrize("active", [True, False])


def network():
    return nn.Sequential(nn.Linear(4, 5), nn.BatchNorm1d(5), nn.GELU(), nn.Linear(5, 2))


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, grad):
        (x,) = ctx.saved_tensors
        return grad * 3 * x * x * torch.ones(x.shape, device=x.device)


def autocast(model, x):
    with torch.autocast(x.device.type, torch.bfloat16):
        outputs = [model(x) for _ in range(3)]
        with torch.no_grad():
            products = [torch.mm(x, x.t()) for _ in range(3)]
    sum(outputs).float().square().sum().backward()
    return outputs, products, torch.mm(x, x.t()), gradients(model)


def hooks(model, x):
    seen = []
    model[0].register_forward_hook(lambda module, args, output: output * 2)
    model[3].register_full_backward_hook(lambda module, inputs, outputs: seen.append(inputs[0]))
    model[0].weight.register_hook(lambda grad: grad.clamp(-0.1, 0.1))
    model[3].bias.register_post_accumulate_grad_hook(lambda p: seen.append(p.grad.sum().item()))
    y = model(x)
    y.retain_grad()
    y.square().sum().backward()
    return seen, y.grad, gradients(model)


def saved_tensor_hooks(model, x):
    with torch.autograd.graph.saved_tensors_hooks(torch.neg, torch.neg):
        y = model(x).square().sum()
    with torch.autograd.graph.save_on_cpu():
        y = y + model(x).sin().sum()
    y.backward()
    return gradients(model)


def autograd_function(model, x):
    Cube.apply(model(x)).sum().backward()
    return gradients(model)


def double_backward(model, x):
    x.requires_grad_()
    (slope,) = torch.autograd.grad(model(x).sin().sum(), x, create_graph=True)
    slope.square().sum().backward()
    return slope, gradients(model)


def checkpointing(model, x):
    x.requires_grad_()
    for reentrant in (True, False):
        checkpoint(model, x, use_reentrant=reentrant).sin().sum().backward()
    return x.grad, gradients(model), model.state_dict()


def writes_to_views(model, x):
    y = model(x).clone()
    y[1:3].mul_(2)
    y[:, 0] = y[:, 1] * 3
    y[y < 0] = 0.5
    y.t()[0].add_(1)
    y.square().sum().backward()
    return y, gradients(model)


def change_of_dtype(model, x):
    model(x).sum().backward()
    weight = model[0].weight
    model.to(torch.float64)
    assert model[0].weight is weight
    return model(x.double()), gradients(model), model.bfloat16().state_dict()


def assigning_data(model, x):
    model[0].weight.data = x[:5] * 2
    model[0].bias.data.add_(1)
    model[3].weight.data = model[3].weight.data[:1]
    model[3].bias.data = x[0, :1]
    model(x).sum().backward()
    return model.state_dict(), gradients(model)


def deep_copy(model, x):
    model.tied = model[0].weight
    twin = copy.deepcopy(model)
    assert twin.tied is twin[0].weight and isinstance(twin.tied, nn.Parameter)
    nn.init.zeros_(model[0].weight)
    return twin(x), model(x), twin.state_dict()


def parameters_as_a_vector(model, x):
    vector = nn.utils.parameters_to_vector(model.parameters())
    nn.utils.vector_to_parameters(vector.detach() * 2, model.parameters())
    return model(x)


def weight_norm(model, x):
    nn.utils.parametrizations.weight_norm(model[0])
    model(x).sin().sum().backward()
    return gradients(model)


def inference(model, x):
    with torch.inference_mode():
        y = model.eval()(x)
        y[0].zero_()
        x[1].add_(1)
    return y * 2, y[1], x


def function_transforms(model, x):
    def loss(state, row):
        return torch.func.functional_call(model.eval(), state, row[None]).sin().sum()

    state = {name: parameter.detach() for name, parameter in model.named_parameters()}
    return torch.func.vmap(torch.func.grad(loss), (None, 0))(state, x)


def forward_mode(model, x):
    with torch.autograd.forward_ad.dual_level():
        y = model[0](torch.autograd.forward_ad.make_dual(x, x.cos())).sin()
        tangent = torch.autograd.forward_ad.unpack_dual(y).tangent
    return tangent, torch.func.jvp(torch.sin, (x,), (x,))


def jacobian(model, x):
    return [torch.autograd.functional.jacobian(model[0], x[0], vectorize=v) for v in (False, True)]


def flop_counter(model, x):
    with FlopCounterMode(display=False) as counter:
        for _ in range(3):
            model(x).sum().backward()
            torch.mm(x, x.t())
    return counter.get_total_flops(), gradients(model)


def conversions(model, x):
    first = x[0, 0]
    plain = [float(first), int(first), bool(first), complex(first), x.tolist(), numpy.array(x)]
    index = x.argmax() % 3
    plain += [[5, 6, 7][index], len(x), first in x, torch.equal(x, x), torch.allclose(x, x + 1)]
    copies = [torch.as_tensor(x, dtype=torch.float64), x.new_tensor([[1, 2]]), x.new(2).fill_(1)]
    copies += [torch.tensor([first, 2.0]), torch.tensor([index, index]), torch.tensor([first > 0])]
    return plain, copies, list(x), x[index], x[[0, 2]], x[numpy.array([1, 0])], reversed(x)


def numpy_scalars(model, x):
    return x * numpy.float32(2), numpy.float64(2) * x, x[numpy.int64(1)], x.sum(numpy.int64(0))


def metadata_in_place(model, x):
    view = x.view(-1)
    x.t_().unsqueeze_(0)[0, 1].zero_()
    return x, view, x.clone().resize_(3), x.stride()


def type_queries(model, x):
    name = "torch.cuda.FloatTensor" if x.is_cuda else "torch.FloatTensor"
    return x.type(torch.DoubleTensor), x.type_as(x.long()), x.type() == name


PROGRAMS = [
    *(autocast, hooks, saved_tensor_hooks, autograd_function, double_backward, checkpointing),
    *(writes_to_views, change_of_dtype, assigning_data, deep_copy, parameters_as_a_vector),
    *(weight_norm, inference, function_transforms, forward_mode, jacobian, flop_counter),
    *(conversions, numpy_scalars, metadata_in_place, type_queries),
]


@pytest.mark.parametrize("program", PROGRAMS)
def test_program_on_global_tensors_matches_local(mesh, program):
    model, x = network(), torch.randn(7, 4)
    expected = program(copy.deepcopy(model), x.clone())
    model, x = amonarch.shard(model, mesh, tp=0), amonarch.shard(x, mesh, dp=0)
    with mesh.activate():
        result = program(model, x)
    # Each rank rounds its terms of a gradient to bfloat16, and they are in the tens.
    rtol, atol = (0.02, 1) if program is autocast else (1e-4, 1e-4)
    torch.testing.assert_close(amonarch.fetch(result).result(), expected, rtol=rtol, atol=atol)


@either_way
@pytest.mark.parametrize("program", PROGRAMS)
def test_program_matches_local(pair, program, active):
    if program in (jacobian, function_transforms) and not active:
        pytest.skip("it calls a factory, which needs an active mesh")
    x = torch.randn(6, 4)
    assert_matches_local(pair, program, network(), x, active=active, rtol=1e-4, atol=1e-4)


def test_failed_factorization_raises_at_the_call(pair):
    with pair.activate():
        for _ in range(3):
            with pytest.raises(torch.linalg.LinAlgError, match="not positive-definite"):
                torch.linalg.cholesky(torch.eye(2) * pair.rank("dp"))
        assert torch.linalg.cholesky(torch.eye(2) * 4).tolist() == [[2, 0], [0, 2]]


@pytest.mark.parametrize(
    "use", [lambda x: x.apply_(abs), lambda x: x.share_memory_(), torch.from_dlpack]
)
def test_direct_use_of_memory_is_refused(one, use):
    with pytest.raises(amonarch.UsageError, match=r"remote function|fetch_shard"):
        use(amonarch.distribute(torch.ones(2), one))


def test_writing_a_saved_tensor_is_noticed(one):
    x = amonarch.distribute(torch.randn(3), one).requires_grad_()
    for write in [lambda y: y.mul_(2.0)] * 3 + [lambda y: torch._foreach_mul_([y], 2.0)]:
        y = x.exp()
        with torch.no_grad():
            write(y)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            y.sum().backward()


@pytest.mark.parametrize("training", [True, False])
def test_transformer(one, training):
    def run(model, x, padding):
        mask = nn.Transformer.generate_square_subsequent_mask(5)
        with torch.set_grad_enabled(training):
            y = model.train(training)(
                x, x, tgt_mask=mask, src_key_padding_mask=padding, memory_key_padding_mask=padding
            )
        return y, torch.autograd.grad(y.sin().sum(), list(model.parameters())) if training else ()

    model = nn.Transformer(8, 2, 1, 1, 16, dropout=0.0, batch_first=True)
    padding = torch.arange(5) >= torch.tensor([[5], [3]])
    assert_matches_local(one, run, model, torch.randn(2, 5, 8), padding)


def test_module_built_on_the_mesh(pair):
    with pair.activate():
        model = nn.Sequential(nn.Linear(5, 3), nn.Linear(3, 2))
        x = torch.randn(4, 5)
        y = model(x)
    state, x, y = amonarch.inspect((model.state_dict(), x, y))
    hidden = F.linear(x, state["0.weight"], state["0.bias"])
    torch.testing.assert_close(y, F.linear(hidden, state["1.weight"], state["1.bias"]))


def test_lazy_module_is_local_until_distributed(one):
    x = torch.randn(4, 5)
    with one.activate():
        layer = nn.LazyLinear(3)
        layer(x)
    assert_matches_local(one, lambda layer, x: layer(x), layer, x)


def test_local_scalar_as_a_size(one):
    size = torch.tensor(3)
    with one.activate():
        made = [torch.arange(size), torch.zeros(2, size), torch.full((2,), size)]
    assert all(isinstance(tensor, amonarch.Tensor) for tensor in made)
    assert [tensor.tolist() for tensor in made] == [[0, 1, 2], [[0.0] * 3] * 2, [3, 3]]


@either_way
def test_loading_local_state(pair, active):
    source, model, file = network(), amonarch.distribute(network(), pair), io.BytesIO()
    torch.save(source.state_dict(), file)
    file.seek(0)
    with (pair if active else amonarch.no_mesh).activate():
        state = torch.load(file)
        model.load_state_dict(state)
    assert {type(value) for value in state.values()} == {torch.Tensor}
    assert_same(amonarch.fetch_all(model.state_dict()).result(), [source.state_dict()] * 2)


def test_saving_a_handle_is_refused(one):
    with pytest.raises(amonarch.UsageError, match=r"fetch_shard.*save"):
        torch.save(amonarch.distribute(network(), one).state_dict(), io.BytesIO())


@pytest.mark.parametrize("workers", [0, 1])
def test_data_loader_stays_local(one, workers):
    rows = TensorDataset(torch.arange(8.0), torch.arange(8))
    with one.activate():
        batches = list(DataLoader(rows, 4, shuffle=True, num_workers=workers))
        (numbers,) = DataLoader(range(4), 4)
    assert {type(tensor) for batch in (*batches, [numbers]) for tensor in batch} == {torch.Tensor}
    assert sorted(torch.cat([labels for _, labels in batches]).tolist()) == list(range(8))


def test_local_tensors_work_inside_activate(one):
    x = torch.randn(4, 4, requires_grad=True)

    def program():
        y = F.cross_entropy(x @ x, x.argmax(1)) + x[[0, 1]].sum() + x.trace() + x.diag().sum()
        return y, torch.autograd.grad(y, x), len(repr(x))

    expected = program()
    with one.activate():
        torch.testing.assert_close(program(), expected)


def test_hook_can_save_a_local_tensor(one):
    local, loaded = torch.randn(3), []

    def hook(grad):
        file = io.BytesIO()
        torch.save(local, file)
        loaded.append(torch.load(io.BytesIO(file.getvalue())))

    x = amonarch.distribute(torch.ones(2), one).requires_grad_()
    x.register_hook(hook)
    x.sum().backward()
    assert_same(loaded, [local])


def test_loss_of_transposed_inputs_can_be_viewed(one):
    def losses(scores, labels):
        return F.nll_loss(scores, labels.permute(2, 1, 0), reduction="none").view(-1)

    assert_matches_local(one, losses, torch.randn(2, 5, 3, 4), torch.randint(5, (4, 3, 2)))


def test_comparing_handles(one):
    x = amonarch.distribute(torch.randn(4), one)
    torch.testing.assert_close(x, x + 1e-8)
    with pytest.raises(AssertionError, match="not close"):
        torch.testing.assert_close(x, x + 1)


def test_device_context(one):
    with one.activate():
        with torch.device("meta"):
            shapes = nn.Linear(2, 2)
        with torch.device("cpu"):
            inner = torch.arange(3) + 1
        shapes.to_empty(device="cpu")
    with torch.device("cpu"), one.activate():
        outer = torch.arange(3) + 1
    assert isinstance(inner, amonarch.Tensor) and isinstance(outer, amonarch.Tensor)
    assert inner.tolist() == outer.tolist() == [1, 2, 3]
    assert type(torch.ones(1)) is torch.Tensor


def test_default_dtype(one):
    def program(x):
        results = [x / 2, x * 1.5, torch.ones(2)]
        torch.set_default_dtype(torch.float64)
        try:
            return results, [[x / 2, x * 1.5, torch.ones(2), x.sin()] for _ in range(3)]
        finally:
            torch.set_default_dtype(torch.float32)

    assert_matches_local(one, lambda x: [program(x) for _ in range(3)], torch.arange(3))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("name", "convert"),
    [
        ("sparse", torch.Tensor.to_sparse),
        ("sparse", torch.Tensor.to_sparse_csr),
        ("opaque", torch.Tensor.to_mkldnn),
        ("quantized", lambda x: torch.quantize_per_tensor(x, 0.1, 0, torch.qint8)),
        ("nested", lambda x: torch.nested.as_nested_tensor([x[0], x[1, :1]])),
    ],
)
@pytest.mark.cpu_only("CUDA has no such conversion", name="opaque")
def test_other_kinds_of_tensor_are_refused_by_name(one, name, convert):
    x = torch.randn(2, 2)
    remote = amonarch.distribute(x, one)
    with pytest.raises(amonarch.UsageError, match=name):
        amonarch.distribute(convert(x), one)
    with pytest.raises(amonarch.UsageError, match=name):
        convert(remote)
    assert_same(amonarch.inspect(remote), x)


def test_sparse_gradients_are_refused_by_name(one):
    table = amonarch.distribute(nn.Embedding(4, 2, sparse=True), one)
    with one.activate(), pytest.raises(amonarch.UsageError, match="sparse"):
        table(torch.tensor([1], device=one.device)).sum().backward()


def test_dtensor_is_refused_by_name(one):
    torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=1)
    try:
        devices = torch.distributed.device_mesh.init_device_mesh("cpu", (1,))
        sharded = DTensor.from_local(torch.ones(2), devices)
        remote = amonarch.distribute(torch.ones(2), one)
        with pytest.raises(amonarch.UsageError, match="DTensor"):
            amonarch.distribute(sharded, one)
        for operands in [(remote, sharded), (sharded, remote)]:
            with pytest.raises(amonarch.UsageError, match="DTensor"):
                torch.mul(*operands)
    finally:
        torch.distributed.destroy_process_group()
