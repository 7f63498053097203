"""`distribute` loses nothing, and a refusal changes nothing."""

import collections
import copy
import dataclasses
import random
import types
from unittest import mock

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import amonarch
from amonarch import distribute, inspect
from amonarch.movement.regions import Region, RegionIndex


def is_remote(*tensors):
    return all(isinstance(tensor, amonarch.Tensor) for tensor in tensors)


@dataclasses.dataclass(frozen=True, slots=True)
class Batch:
    x: object
    name: str = "batch"


def test_tensors_and_modules_are_found_in_any_container(pair):
    x, layer = torch.arange(4.0), nn.Linear(1, 1)
    inner = collections.defaultdict(list, a=collections.deque([types.SimpleNamespace(x=x)]))
    tree = collections.UserDict(batch=Batch(inner), again=x)
    tree["self"] = tree
    moved = distribute(tree, pair, {"dp": 0})
    assert moved["self"] is moved and moved["batch"].x["a"][0].x is moved["again"]
    assert tree["again"] is x
    assert inspect(moved, dp=1)["batch"].x["a"][0].x.tolist() == [2, 3]
    assert inspect(amonarch.reduce(moved, "dp"))["self"]["again"].tolist() == [2, 4]
    holder = Batch([layer])
    assert distribute(holder, pair) is holder and is_remote(layer.weight)
    with pytest.raises(TypeError, match="only once"):
        distribute([layer.parameters()], pair)


def test_a_tokenizers_and_a_models_output_keep_their_classes_and_fields(pair):
    from transformers.tokenization_utils_base import BatchEncoding
    from transformers.utils import ModelOutput

    @dataclasses.dataclass
    class Output(ModelOutput):
        loss: object = None
        logits: object = None

    tree = BatchEncoding({"input_ids": torch.ones(2)}, n_sequences=2), Output(logits=torch.ones(2))
    encoding, output = moved = distribute(tree, pair)
    assert is_remote(encoding.input_ids, output.logits) and encoding.n_sequences == 2
    encoding, output = inspect(amonarch.reduce_(moved, "dp"))
    assert output.logits is output["logits"] is output[0] and output.loss is None
    assert encoding["input_ids"].tolist() == output.logits.tolist() == [2, 2]


def test_a_modules_containers_are_moved_and_a_fetch_gives_a_module_of_its_own(pair):
    model = nn.Sequential(nn.LSTM(2, 2), nn.Dropout())
    model.masks = model[1].masks = {"causal": [torch.ones(2)]}
    model.spare, model.log = [nn.Linear(1, 1)], (log := [])
    expected = model[0](x := torch.randn(3, 2))[0]
    distribute(model, pair)
    assert is_remote(model.masks["causal"][0], model.spare[0].weight)
    assert model.masks is model[1].masks and model.log is log
    with pair.activate():
        y = model[0](distribute(x, pair))[0]
    assert_close(inspect(y), expected)
    here = inspect(model).eval()
    assert type(here[0].bias_hh_l0) is nn.Parameter and model[1].training
    assert_close(here[0](x)[0], expected)


def test_hooks_gradients_and_attributes_follow_a_parameter(pair):
    def run(move):
        torch.manual_seed(0)
        model, x, seen = nn.Linear(2, 1), torch.ones(2), []
        model(x).backward()
        model.weight.notes = {"mask": torch.tensor([1.0, 0.0])}
        hooks = [
            model.weight.register_hook(lambda grad: grad * model.weight.notes["mask"]),
            model.weight.register_hook(lambda grad: grad + 5),
            model.bias.register_post_accumulate_grad_hook(lambda p: seen.append(p is model.bias)),
        ]
        model, x = move((model.requires_grad_(False), x))
        model.requires_grad_()
        for hook in (*hooks, hooks[0]):
            model(x).backward()
            hook.remove()
        return model.weight.grad, model.bias.grad, seen

    assert_close(inspect(run(lambda tree: distribute(tree, pair))), run(lambda tree: tree))


def test_a_copy_has_the_hooks_of_its_time_and_keeps_later_ones_to_itself(pair):
    weight = nn.Parameter(torch.ones(()))
    hook = weight.register_hook(lambda grad: grad * 2)
    moved = distribute(weight, pair)
    moved.register_hook(lambda grad: grad * 10)
    (moved * 1).backward()
    (weight * 1).backward()
    assert (moved.grad.item(), weight.grad.item()) == (20, 2)
    hook.remove()
    (moved * 1).backward()
    assert moved.grad.item() == 30


def tied():
    first, second = nn.Linear(2, 2), nn.Linear(2, 2)
    second.weight = first.weight
    first.register_buffer("table", torch.ones(2))
    second.register_buffer("table", first.table)
    return first, second


def test_ties_hold_across_calls(pair):
    first, second = tied()
    distribute(first, pair)
    nn.init.constant_(second.weight, 3)
    second.weight.register_hook(torch.zeros_like)
    distribute(second, pair)
    assert first.weight is second.weight and first.table is second.table
    first.weight.sum().backward()
    assert inspect(first.weight).eq(3).all() and not inspect(first.weight.grad).any()


def test_a_tie_that_cannot_hold_is_refused(mesh, pair):
    first, second = tied()
    distribute(first, pair)
    for target, split in ((mesh, None), (pair, {"dp": 0})):
        with pytest.raises(amonarch.WrongMesh, match="tied"):
            distribute(second, target, split)
    nn.init.zeros_(first.weight), nn.init.ones_(second.weight)
    with pytest.raises(amonarch.UsageError, match="both have been written"):
        distribute(second, pair)
    assert not any(map(is_remote, second.state_dict().values()))
    second.weight = nn.Parameter(second.weight.clone())
    assert distribute(second, mesh).table.mesh is mesh


VIEWS = {
    "transposed": lambda w: nn.Parameter(w.t()),
    "same memory": lambda w: nn.Parameter(w.data),
    "rows": lambda w: nn.Parameter(w.data[1:]),
    "column": lambda w: nn.Parameter(w.data[:, 1]),
}


@pytest.mark.parametrize("calls", [1, 2])
@pytest.mark.parametrize("name", VIEWS)
def test_parameters_that_share_memory_go_on_sharing_it(pair, name, calls):
    def run(move):
        torch.manual_seed(0)
        first, second = nn.Linear(2, 3), nn.Module()
        second.weight = VIEWS[name](first.weight)
        move([first, second] if calls == 1 else first)
        second.weight.data.mul_(2)
        move(second)
        optimizer = torch.optim.SGD([first.weight, second.weight], lr=0.1)
        for _ in range(2):
            (first.weight.sum() + second.weight.square().sum()).backward()
            optimizer.step()
        return first.weight, second.weight, first.weight.grad, second.weight.grad

    assert_close(inspect(run(lambda tree: distribute(tree, pair))), run(lambda tree: tree))


def test_shared_memory_that_cannot_stay_shared_is_refused(mesh, pair):
    def parameters(*views):
        return [nn.ParameterList([view]) for view in views]

    whole = torch.zeros(4, 4)
    first, second, third = parameters(whole[:2], whole[1:3], whole[:2].t())
    with pytest.raises(amonarch.UsageError, match="share memory"):
        distribute([first, second], pair, {"dp": 0})
    distribute(first, pair)
    with pytest.raises(amonarch.UsageError, match="in one call"):
        distribute(second, pair)
    with pytest.raises(amonarch.WrongMesh, match="tied"):
        distribute(third, mesh)
    left, right, far = parameters(*torch.zeros(2, 6).chunk(3, 1))  # these only interleave
    distribute([left, right], pair, {"dp": 0})
    assert distribute(far, mesh)[0].mesh is mesh and left[0].shape == (1, 2)


@pytest.mark.parametrize("dim", [0, 1], ids=["rows", "columns"])
def test_the_parts_of_one_buffer_are_not_all_compared_with_each_other(dim):
    mesh, parts = amonarch.Simulator(n=1).mesh, torch.zeros(100, 100).unbind(dim)
    modules = [nn.ParameterList([part]) for part in parts]
    with mock.patch.object(Region, "overlaps", return_value=False) as overlaps:
        for module in modules:
            distribute(module, mesh)
    assert overlaps.call_count <= 4 * len(parts)


def test_an_index_of_regions_misses_no_overlap():
    def view():
        storage = numbers.view(draw.choice([torch.int16, torch.int32]))
        dims = [(draw.randrange(4), draw.choice([0, 1, 2, 5, 12])) for _ in range(2)]
        return storage.as_strided(*zip(*dims, strict=True), draw.randrange(100))

    def bytes_in(tensor):
        at = torch.arange(400).as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
        return {
            n * tensor.itemsize + i for n in at.flatten().tolist() for i in range(tensor.itemsize)
        }

    draw, numbers = random.Random(0), torch.zeros(200, dtype=torch.int32)
    index, added = RegionIndex(), []
    for tensor in (view() for _ in range(400)):
        region, own = Region.of(tensor), bytes_in(tensor)
        assert {other for other, theirs in added if own & theirs} <= {*index.near(region)}
        index.add(region)
        added.append((region, own))


def test_a_parameter_outside_its_module_is_tied_to_it_and_to_no_other_copy(mesh, pair):
    for order in (list, reversed):
        layer = nn.Linear(2, 2)
        trees = [layer, {"w": layer.weight}]
        moved = [distribute(tree, pair) for tree in order(trees)]
        assert next(tree for tree in moved if tree is not layer)["w"] is layer.weight
        assert distribute(trees[1], mesh)["w"].mesh is mesh
    weight = nn.Parameter(torch.ones(2))
    first, second = distribute(weight, pair), distribute(weight, pair)
    nn.init.zeros_(first)
    assert second.tolist() == [1, 1]


class Scaled(nn.Parameter):
    def scaled(self):
        return self * 3


def test_a_bare_parameter_keeps_its_gradient_and_its_class(pair):
    weight = Scaled(torch.arange(4.0))
    weight.square().sum().backward()
    moved = distribute(weight, pair, {"dp": 0})
    assert is_remote(moved) and isinstance(moved, Scaled)
    moved.scaled().sum().backward()
    torch.optim.SGD([moved], lr=1).step()
    assert [t.tolist() for t in inspect([moved, moved.grad], dp=1)] == [[-5, -6], [7, 9]]
    hooked = type("Hooked", (nn.Parameter,), {"__torch_function__": classmethod(_plainly)})
    with pytest.raises(amonarch.UsageError, match="__torch_function__"):
        distribute(hooked(torch.ones(1)), pair)


def _plainly(cls, function, kinds, args=(), kwargs=None):
    return nn.Parameter.__torch_function__(function, kinds, args, kwargs or {})


class Holder:
    def __init__(self, *held):
        self.held = held


def test_a_modules_objects_are_moved_unless_they_own_the_module(pair):
    model = nn.Sequential(nn.Linear(1, 1), nn.Linear(1, 1))
    model[0].rope = model[1].rope = Holder(torch.ones(2))
    model[1].trainer = trainer = Holder(model, torch.ones(2), teacher := nn.Linear(1, 1))
    model.config = config = Holder(1)
    distribute(model, pair)
    assert model[0].rope is model[1].rope and is_remote(*model[0].rope.held)
    assert model[1].trainer is trainer and model.config is config and not is_remote(teacher.weight)


@pytest.mark.parametrize("kind", [nn.ParameterDict, dict])
def test_hooks_that_close_over_parameters_see_what_those_became(pair, kind):
    def run(move):
        a, b, seen = nn.Parameter(torch.ones(2)), nn.Parameter(torch.ones(())), []
        a.register_hook(lambda grad: grad + torch.stack([a, a * b]).detach().sum(0))
        a.register_post_accumulate_grad_hook(lambda _: seen.append(a.grad * 1))
        moved = move(kind({"a": a, "b": b}))
        nn.init.constant_(moved["a"], 5), nn.init.constant_(moved["b"], 2)
        moved["a"].sum().backward()
        return moved["a"].grad, seen

    assert_close(inspect(run(lambda tree: distribute(tree, pair))), run(lambda tree: tree))


@pytest.mark.parametrize("flaw", ["grad", "attribute", "name"])
def test_a_refusal_changes_nothing(pair, flaw):
    model = nn.Linear(2, 2)
    optimizer = torch.optim.SGD([model.weight])
    if flaw == "grad":
        model.bias.grad = torch.ones(2).to_sparse()
    else:
        setattr(model.bias, "mesh" if flaw == "name" else "mask", torch.ones(2, device="meta"))
    with pytest.raises(amonarch.UsageError):
        distribute(model, pair)
    assert not any(map(is_remote, model.parameters()))
    optimizer.step()


@pytest.mark.parametrize("stale_gradient", [False, True])
def test_an_optimizer_with_any_parameter_left_behind_is_refused(pair, stale_gradient):
    body, head = nn.Linear(2, 2), distribute(nn.Linear(2, 1), pair)
    if stale_gradient:
        body(torch.ones(2)).sum().backward()
    optimizer = torch.optim.SGD([{"params": head.parameters()}, {"params": [body.bias]}])
    reference = copy.deepcopy(body)
    head(distribute(body, pair)(distribute(torch.ones(2), pair))).backward()
    with pytest.raises(amonarch.LocalTensor, match="parameter 0 of this optimizer's group 1"):
        optimizer.step()
    torch.optim.SGD(reference.parameters()).step()


def test_a_copied_tensor_is_left_behind_only_if_its_copy_gets_the_gradients(pair):
    weight = torch.ones((), requires_grad=True)
    optimizer = torch.optim.SGD([weight], lr=1)
    (moved := distribute(weight, pair)).square().backward()
    with pytest.raises(amonarch.LocalTensor, match="after distribute"):
        optimizer.step()
    weight.square().backward()
    optimizer.step()
    assert (weight.item(), moved.item()) == (-1, 1)


def test_neither_a_closure_nor_a_zeroed_gradient_hides_a_copy_left_behind(pair):
    weight = nn.Parameter(torch.ones(()))
    optimizer, moved = torch.optim.LBFGS([weight]), distribute(weight, pair)

    def closure(tensor=moved):
        optimizer.zero_grad(set_to_none=False)
        (loss := tensor.square()).backward()
        return loss

    with pytest.raises(amonarch.LocalTensor):
        optimizer.step(closure)
    weight.grad = torch.zeros(())
    with pytest.raises(amonarch.LocalTensor):
        torch.optim.SGD([weight]).step()
    moved.grad = None
    optimizer.step(closure=lambda: closure(weight))
    assert abs(weight.item()) < 1e-4


@pytest.mark.filterwarnings("ignore:TypedStorage")
def test_addresses_tell_aliases_as_local_ones_do(pair):
    def facts(x):
        tensors = [x[1:].detach(), x, x.data, x.t(), x[1], x.view(torch.uint8)[1, 4:], x + 1, x[:0]]
        return [
            (
                a.data_ptr() == b.data_ptr(),
                a.untyped_storage() is b.untyped_storage(),
                a.storage().data_ptr() == b.untyped_storage().data_ptr(),
                a.data_ptr() and a.data_ptr() - a.untyped_storage().data_ptr(),
                a.untyped_storage().nbytes(),
            )
            for a in tensors
            for b in tensors
        ]

    x = distribute(torch.ones(3, 2), pair)
    assert facts(x) == facts(torch.ones(3, 2))
    lent, borrow = amonarch.Stream("side").borrow(x[1])
    with borrow:
        assert lent.data_ptr() == x[1].data_ptr()
    with pytest.raises(RuntimeError):
        x.untyped_storage().resize_(0)
