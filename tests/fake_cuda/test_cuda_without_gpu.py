"""Handles that say `cuda` on a torch with no GPU, and `mock_cuda`."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from pretend_gpu import pretend_gpu
from support import assert_same
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import amonarch
from amonarch import distribute, inspect, mock_cuda
from amonarch.fake_cuda import autocast, kernels
from amonarch.torch_compat.cuda import cuda_autocast_ops
from amonarch.torch_compat.dispatcher import DispatchMode
from amonarch.torch_compat.operators import schema_of
from amonarch.torch_compat.patches import Patch
from amonarch.torch_compat.tensors import fake_tensor

aten = torch.ops.aten


@pytest.fixture
def gpu(tmp_path):
    torch.manual_seed(0)
    with pretend_gpu(tmp_path) as gpu:
        yield gpu
    assert gpu.devices <= {"cpu", "cuda"}, "the stand-in reached a worker"


class Seen(DispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.calls.append((op, args, kwargs or {}))
        return op(*args, **(kwargs or {}))

    @property
    def names(self):
        return [op.overloadpacket.__name__ for op, _, _ in self.calls]


def zeroed_at(index, tensor):
    tensor[index] = 0
    return tensor


WAYS_TO_THE_GPU = {
    "factory": lambda: torch.arange(3.0, device="cuda"),
    "index": lambda: torch.arange(3.0, device=0),
    "data": lambda: torch.tensor([0.0, 1, 2], device="cuda:0"),
    "cuda": lambda: torch.arange(3.0).cuda(),
    "to": lambda: torch.arange(3).to("cuda", torch.float32),
    "unbound to": lambda: torch.Tensor.to(torch.arange(3.0), device=torch.device("cuda")),
    "local": lambda: torch.from_numpy(torch.arange(3.0).numpy().copy()).cuda(),
    "like": lambda: torch.zeros_like(torch.ones(3), device="cuda") + torch.arange(3).cuda(),
    "new_tensor": lambda: torch.ones(1).cuda().new_tensor([0, 1, 2]),
    "new": lambda: torch.ones(1).cuda().new([0, 1, 2]),
    "as_tensor": lambda: torch.as_tensor(range(3), dtype=torch.float32, device="cuda"),
    "asarray": lambda: torch.asarray([0.0, 1, 2], device="cuda", requires_grad=True).detach(),
    "lists in a tuple": lambda: torch.arange(3.0, device="cuda").diag()[range(3), [0, 1, 2]],
    "assigned by list": lambda: zeroed_at([0], torch.tensor([5.0, 1, 2], device="cuda")),
    "list index": lambda: torch.arange(5.0, device="cuda").flip(0)[[4, 3, 2]],
}


@pytest.mark.parametrize("way", WAYS_TO_THE_GPU)
def test_a_tensor_gets_to_the_gpu_with_its_values(gpu, way):
    with gpu.mesh.activate():
        x = WAYS_TO_THE_GPU[way]()
    assert isinstance(x, amonarch.Tensor) and x.device == torch.device("cuda", 0)
    assert (x.is_cuda, x.is_meta, x.is_cpu, x.get_device()) == (True, False, False, 0)
    assert x.type() == "torch.cuda.FloatTensor"
    assert x.cuda() is x and x.to(x.device) is x and x.cpu().is_cpu
    assert_same(inspect(x), torch.arange(3.0))


def test_devices_are_told_apart(gpu):
    with gpu.mesh.activate():
        host, device = torch.ones(2), torch.ones(2, device="cuda")
        assert not host.is_cuda and device.to("meta").is_meta
        with pytest.raises(RuntimeError, match=r"cuda:0.*cpu|cpu.*cuda:0"):
            device + host
        with pytest.raises(amonarch.UsageError, match=r"no device 'cuda:1'; use mesh\.device"):
            host.to("cuda:1")


@pytest.mark.parametrize("made_on_mesh", [False, True])
def test_a_module_moves_with_its_weights_tied(gpu, made_on_mesh):
    def tied():
        model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2), nn.Linear(2, 2))
        model[2].weight = model[0].weight
        return model

    model = tied()
    with gpu.mesh.activate():
        model = tied() if made_on_mesh else model
        before = inspect(model.state_dict())
        assert model.cuda() is model
    assert model[2].weight is model[0].weight
    assert all(tensor.is_cuda for tensor in model.state_dict().values())
    assert_same(inspect(model.state_dict()), before)


def test_a_meta_module_gets_its_memory_on_the_gpu(gpu):
    with torch.device("meta"):
        model = nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3))
    with gpu.mesh.activate():
        model.to_empty(device="cuda")
    assert all(x.is_cuda and x.mesh is gpu.mesh for x in model.state_dict().values())
    nn.init.ones_(model[0].weight).sum().backward()
    assert_same(inspect([model[0].weight, model[0].weight.grad]), [torch.ones(3, 2)] * 2)


@pytest.mark.skipif(torch.cuda.is_available(), reason="these are torch's own beside a GPU")
def test_synchronizing_does_nothing_and_the_current_device_is_the_ranks():
    def double(x):
        torch.cuda.synchronize(x.device)
        return 2 * x

    with mock_cuda():
        x = torch.ones(3, device=torch.cuda.current_device())
        torch.cuda.synchronize()
        assert amonarch.remote(double, propagate="mocked")(x).is_cuda


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(4, 8), nn.Linear(8, 1)

    def inner(self, x):
        # Backward runs this again, out of sight of function modes.
        ramp = torch.arange(8, device=x.device) * torch.tensor(0.5, device=x.device)
        return (self.first(x) + ramp.to(x.device)).tanh()

    def forward(self, x, reentrant):
        return self.last(checkpoint(self.inner, x, use_reentrant=reentrant))


@pytest.mark.parametrize(
    ("options", "op"),
    [
        ({}, "aten._foreach_lerp_.Scalar"),
        ({"fused": True}, "aten._fused_adamw_.default"),
        ({"foreach": False}, "aten.lerp_.Scalar"),
    ],
)
def test_training_matches_local_torch(gpu, options, op):
    def train(model, x):
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.1, **options)
        for step in range(3):
            optimizer.zero_grad()
            with getattr(x, "mesh", amonarch.no_mesh).activate():
                loss = model(x.requires_grad_(), reentrant=step == 1).square().mean()
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
        return model.state_dict()

    local = (Net(), torch.randn(5, 4))
    actual = inspect(train(*distribute(copy.deepcopy(local), gpu.mesh)))
    torch.testing.assert_close(actual, train(*local))
    assert op in gpu.ops and "aten._foreach_norm.Scalar" in gpu.ops


def test_autocast_reaches_forward_recomputation_and_backward(gpu):
    def gradient(model, x, device):
        with torch.autocast(device, torch.bfloat16):
            y = checkpoint(model, x, use_reentrant=False)
        y.float().sum().backward()
        return y, model[0].weight.grad

    local = (nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2)), torch.randn(5, 4))
    actual = inspect(gradient(*distribute(copy.deepcopy(local), gpu.mesh), "cuda"))
    assert [tensor.dtype for tensor in actual] == [torch.bfloat16, torch.float32]
    assert_same(actual, gradient(*local, "cpu"))


def test_autocast_casts_a_weight_once_in_a_region():
    with mock_cuda(), Seen() as seen:
        layer, x = nn.Linear(2, 2, bias=False, device="cuda"), torch.ones(2, 2, device="cuda")
        for _ in range(2):
            with torch.autocast("cuda"):
                layer(layer(x))
    casts = [args for op, args, _ in seen.calls if op is aten._to_copy.default]
    assert sum(args[0] is layer.weight for args in casts) == 2


def dtypes_below_autocast(op, make, dtypes):
    """What reaches the kernel below autocast, when the op is given tensors of these dtypes."""
    tensors, found = iter(dtypes * 9), []
    plain = {"int": 1, "float": 1.0, "number": 1, "bool": False, "str": "x", "List[int]": [1]}

    def example(kind):
        if kind in ("Tensor", "Optional[Tensor]"):
            return make(next(tensors))
        if kind in ("List[Tensor]", "List[Optional[Tensor]]"):  # the second holds indices
            return [make(next(tensors) if kind == "List[Tensor]" else torch.int64)]
        return plain.get(kind)

    def below(*args, **kwargs):
        leaves = torch.utils._pytree.tree_leaves((args, kwargs))
        found.extend(
            getattr(x, "dtype", x) for x in leaves if isinstance(x, torch.Tensor | torch.dtype)
        )
        raise InterruptedError

    given = [a for a in schema_of(op).arguments if not a.has_default_value()]
    args = [example(str(argument.type)) for argument in given]
    norms = [aten.norm.ScalarOpt_dtype, aten.norm.ScalarOpt_dim_dtype]
    with torch.library._scoped_library("aten", "IMPL") as library:
        for spied in [op, *(norms if op.overloadpacket is aten.norm else ())]:
            library.impl(spied, below, "Tracer")  # the key between autocast and autograd
        tracer = torch._C._IncludeDispatchKeyGuard(torch._C._parse_dispatch_key("Tracer"))
        with pytest.raises(InterruptedError), torch.autocast("cuda", torch.bfloat16), tracer:
            op(*args)
    return found


@pytest.mark.filterwarnings("ignore:Warning only once")
@pytest.mark.parametrize(
    "dtypes",
    [[torch.bfloat16], [torch.bfloat16, torch.float32], [torch.float64, torch.int64]],
    ids=str,
)
def test_autocast_treats_each_op_as_torchs_own_kernel_does(dtypes):
    fakes = fake_tensor.FakeTensorMode()

    def fake(dtype):
        shape_only = torch.empty(2, dtype=dtype, device="meta")
        return fake_tensor.FakeTensor(fakes, shape_only, torch.device("cuda", 0))

    def stand_in(dtype):
        return torch.empty(2, dtype=dtype, device="cuda")

    ops = [op for op in cuda_autocast_ops() if autocast.policy_of(op)]
    assert len(ops) > 100
    with mock_cuda():
        for op in ops:
            expected = dtypes_below_autocast(op, fake, dtypes)
            assert dtypes_below_autocast(op, stand_in, dtypes) == expected, op


@pytest.mark.parametrize(
    ("kernel", "dtype", "width", "options"),
    [
        ("flash", torch.bfloat16, 64, {"is_causal": True, "dropout_p": 0.1}),
        ("flash", torch.float16, 20, {}),
        ("efficient", torch.float32, 64, {"is_causal": True}),
        ("efficient", torch.bfloat16, 512, {}),
        ("efficient", torch.bfloat16, 64, {"attn_mask": torch.ones(5, 5, dtype=torch.bool)}),
        (None, torch.float32, 6, {}),
        (None, torch.float64, 64, {}),
    ],
)
def test_attention_takes_the_kernel_that_a_gpu_would(kernel, dtype, width, options):
    with mock_cuda(), Seen() as seen:
        q = torch.ones(2, 3, 5, width, dtype=dtype, device="cuda", requires_grad=True)
        options = {k: v.cuda() if torch.is_tensor(v) else v for k, v in options.items()}
        F.scaled_dot_product_attention(q, q, q, **options).sum().backward()
    name = f"_scaled_dot_product_{kernel}_attention"
    fused = [op for op in seen.names if "attention" in op]
    assert fused == ([name, f"{name}_backward"] if kernel else []) and q.grad.shape == q.shape


def test_attention_follows_the_allowed_backends_and_inference_mode(gpu):
    q = distribute(torch.ones(1, 2, 4, 8, dtype=torch.bfloat16), gpu.mesh)
    with sdpa_kernel(SDPBackend.MATH):
        assert_same(inspect(F.scaled_dot_product_attention(q, q, q)), inspect(q))
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION), pytest.raises(RuntimeError, match="No available"):
        F.scaled_dot_product_attention(q.float(), q.float(), q.float())
    with torch.inference_mode():
        F.scaled_dot_product_attention(q, q, q)
    inspect(q)
    assert gpu.ops[-1] == "aten._scaled_dot_product_flash_attention.default"


@pytest.mark.parametrize("masked", [False, True])
def test_padding_for_a_fused_kernel_leaves_the_values_alone(masked):
    """The kernel's arguments, run through the textbook formula, give what was asked for."""
    q, k, v = torch.randn(3, 1, 2, 5, 12 if not masked else 8).bfloat16()
    mask = torch.rand(5, 5).add(torch.eye(5)) > 0.5 if masked else None

    class Textbook(DispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if "attention" not in str(op):
                return op(*args, **(kwargs or {}))
            bias = args[3] if masked else None
            assert args[0].shape[-1] % 8 == 0 and (bias is None or bias.stride(2) % 8 == 0)
            mixed = F.scaled_dot_product_attention(*args[:3], bias, **kwargs)
            return (mixed,) * 4 if masked else (mixed, *[mixed] * 3, 0, 0, *[mixed] * 3)

    with pytest.MonkeyPatch.context() as patch, Textbook():
        patch.setattr(kernels, "stands_in", lambda _: True)
        actual = kernels.attention(q, k, v, mask)
    torch.testing.assert_close(actual, F.scaled_dot_product_attention(q, k, v, mask))


def test_dropout_is_one_kernel_that_keeps_a_mask_of_bytes(gpu):
    kept = inspect(F.dropout(distribute(torch.ones(1000), gpu.mesh), 0.5))
    assert gpu.ops == ["aten.native_dropout.default"] and set(kept.tolist()) == {0, 2}


@pytest.mark.parametrize(("low", "high"), [(-1, 2), (4, 5)])
@pytest.mark.filterwarnings("ignore:mean is more than")
def test_a_truncated_normal_has_its_distribution(gpu, low, high):
    def quartiles(tensor):
        values = inspect(nn.init.trunc_normal_(tensor, 0.5, 0.8, low, high))
        assert low <= values.min() and values.max() <= high
        return values.quantile(torch.tensor([0.25, 0.5, 0.75]))

    blank = torch.full([20_000], math.nan)
    actual = quartiles(distribute(blank, gpu.mesh))
    torch.testing.assert_close(actual, quartiles(blank), rtol=0, atol=0.03)


def test_a_mocked_propagator_may_build_and_differentiate_a_cuda_module():
    def gradient(x):
        assert x.is_cuda
        layer = nn.Linear(3, 5).cuda()
        with torch.autocast("cuda"):
            y = layer(x.t().contiguous()[[0]] + torch.ones(3).to("cuda"))
        y.sum().backward()
        return y.detach(), layer.weight.grad

    with mock_cuda():
        y, grad = amonarch.remote(gradient, propagate="mocked")(torch.ones(3, 2, device="cuda"))
    assert (y.dtype, grad.shape, grad.is_cuda) == (torch.float16, (5, 3), True)


def test_mock_cuda_trains_a_model_that_no_machine_could_hold():
    with mock_cuda():
        with torch.device("cuda"):
            model = nn.TransformerEncoderLayer(1 << 18, 1 << 11, 1 << 20, batch_first=True)
        nn.init.trunc_normal_(model.linear1.weight)
        optimizer = torch.optim.AdamW(model.parameters())
        with torch.autocast("cuda", torch.bfloat16):
            model(torch.randn(2, 7, 1 << 18, device="cuda")).sum().backward()
        optimizer.step()
    moment = optimizer.state[model.linear1.weight]["exp_avg"]
    assert moment.is_cuda and moment.shape == (1 << 20, 1 << 18)


async def test_awaiting_a_mock_tensor_completes():
    with mock_cuda():
        x = torch.ones(3, device="cuda")
        assert await x is x and (await amonarch.ready({"x": x}))["x"] is x


def test_mock_cuda_leaves_cpu_tensors_and_meshes_alone(one):
    with mock_cuda():
        assert type(torch.ones(3)) is torch.Tensor and torch.tensor([1, 2]).sum().item() == 3
        assert amonarch.get_active_mesh() is None
        with one.activate():
            assert torch.ones(3).mesh is one


@pytest.mark.parametrize(
    "read", [torch.Tensor.item, bool, float, inspect, torch.nonzero, lambda x: x.cpu().tolist()]
)
def test_reading_a_mock_value_names_the_line_and_the_remedy(read):
    with mock_cuda(), pytest.raises(amonarch.NoValues, match="outside mock_cuda") as caught:
        read(torch.ones(1, device="cuda"))
    assert __file__ in str(caught.value)


def test_the_stand_ins_changes_can_be_undone_and_made_again():
    """As happens around each block of `mock_cuda` beside a real GPU."""

    def is_changed():
        kernels = torch._C._dispatch_dump("aten::mm")
        return "torch_compat/operators.py" in kernels, hasattr(torch.nn.Module.to, "__wrapped__")

    with amonarch.mock_cuda():
        assert is_changed() == (True, True)
    Patch.STAND_INS.undo()
    assert is_changed() == (False, False)
    with amonarch.mock_cuda(), torch.autocast("cuda"):
        weight = torch.ones(2, 2, device="cuda")
        assert (weight @ weight).dtype is torch.float16
