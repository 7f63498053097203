"""`distribute` loses nothing, and a refusal changes nothing."""

import collections
import copy
import dataclasses
import types

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import amonarch
from amonarch import distribute, inspect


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
