"""The mistakes that newcomers make get an error that names the repair."""

import pytest
import torch
from support import assert_same, per_rank

import amonarch
from amonarch import distribute, fetch_shard, local_mesh, remote


def total(tensor):
    return tensor.sum().item()


MISTAKES = [
    (lambda x: local_mesh(2), TypeError, r"local_mesh\(dp=2\)"),
    (lambda x: local_mesh(dp=2).activate(), AttributeError, "await it"),
    (lambda x: fetch_shard(x).item(), AttributeError, "await it"),
    (lambda x: f"{fetch_shard(x):.3f}", TypeError, "await it"),
    (lambda x: distribute(torch.ones(2), x.mesh, split="dp"), TypeError, "{'dp': 0}"),
    (lambda x: distribute(torch.ones(()), x.mesh, {"dp": 0}), IndexError, "no such split"),
    (lambda x: distribute(x, x.mesh, {"dp": 0}), amonarch.WrongMesh, "no_mesh"),
    (lambda x: x + torch.ones(1), amonarch.LocalTensor, "no_mesh"),
    (lambda x: remote(total)(x).result(), amonarch.RanksDisagree, "call_on_all_and_fetch"),
    (lambda x: remote(total).call_on_shard_and_fetch(x, dp=1), TypeError, "shard="),
    (lambda x: amonarch.save(x, __file__), FileExistsError, "is a directory"),
    (lambda x: amonarch.load(__file__, x.mesh), FileNotFoundError, "torch.load"),
]


@pytest.mark.parametrize(("mistake", "error", "repair"), MISTAKES)
def test_the_error_names_the_repair(pair, mistake, error, repair):
    x = per_rank(pair, torch.arange(2.0).view(2, 1))
    with pytest.raises(error, match=repair):
        mistake(x)
    assert amonarch.inspect(x, dp=1).item() == 1


async def test_a_tilde_in_a_checkpoints_path_is_the_home(pair, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    await amonarch.save(distribute(torch.ones(2), pair), "~/run")
    assert (tmp_path / "home/run/manifest.json").exists()
    assert_same(await fetch_shard(await amonarch.load("~/run", pair)), torch.ones(2))


def test_gradients_accumulate_over_replays_as_the_error_advises(one):
    def trained(model, place, compile, set_to_none):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        accumulate = compile(lambda batch: model(batch).square().mean().backward())
        for step in range(9):
            accumulate(place(torch.full((2, 3), step / 9)))
            if step % 3 == 2:
                optimizer.step()
                optimizer.zero_grad(set_to_none=set_to_none)
        return model.weight.detach()

    def linear():
        torch.manual_seed(0)
        return torch.nn.Linear(3, 1)

    def on_workers(**options):
        model = distribute(linear(), one)
        return trained(model, lambda t: distribute(t, one), amonarch.compile(warmup=1), **options)

    with pytest.raises(amonarch.Dropped, match="set_to_none=False"):
        on_workers(set_to_none=True)
    expected = trained(linear(), lambda t: t, lambda function: function, set_to_none=True)
    torch.testing.assert_close(amonarch.inspect(on_workers(set_to_none=False)), expected)
