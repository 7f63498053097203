"""Random numbers follow the controller's generator."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from support import assert_same
from torch.utils.checkpoint import checkpoint

import amonarch
from amonarch.handles import rng

DRAWS = {
    "randn": lambda: torch.randn(32),
    "randint": lambda: torch.randint(1000, (32,)),
    "randperm": lambda: torch.randperm(32),
    "rand_like": lambda: torch.rand_like(torch.ones(32)),
    "dropout": lambda: F.dropout(torch.arange(1.0, 65.0)),
    "multinomial": lambda: torch.multinomial(torch.ones(100), 32),
    "trunc_normal": lambda: torch.nn.init.trunc_normal_(torch.empty(32)),
    "rrelu": lambda: F.rrelu(-torch.ones(32), training=True),
    "gamma": lambda: torch.distributions.Gamma(torch.ones(32), 1.0).sample(),
    "attention": lambda: F.scaled_dot_product_attention(
        *[torch.arange(32.0).view(1, 1, 8, 4).sin()] * 3, dropout_p=0.5
    ),
}


def draw(mesh, name, count=4):
    torch.manual_seed(7)
    with mesh.activate():
        values = torch.stack([DRAWS[name]() for _ in range(count)])
    return amonarch.fetch_all(values).result()


@pytest.mark.parametrize("name", DRAWS)
def test_a_seed_gives_the_same_numbers_on_any_mesh(one, pair, mesh, name):
    first, *others = [*draw(one, name), *draw(pair, name), *draw(mesh, name), *draw(one, name)]
    assert_same(others, [first] * 7)
    assert len(first.flatten(1).unique(dim=0)) == 4


@pytest.mark.parametrize("name", sorted(DRAWS.keys() - {"trunc_normal"}))
def test_vary_rng(mesh, name):
    with mesh.vary_rng("dp"):
        a, b, c, d = draw(mesh, name)
    assert torch.equal(a, b) and torch.equal(c, d) and not torch.equal(a, c)


def test_distribution(one):
    with one.activate():
        sample = amonarch.inspect(torch.randn(40_000) * 2 + 1)
    assert sample.mean().item() == pytest.approx(1, abs=0.05)
    assert sample.std().item() == pytest.approx(2, abs=0.05)


def test_generators_and_saved_state(one):
    with one.activate():
        state = torch.get_rng_state()
        own = [torch.rand(4, generator=torch.Generator().manual_seed(s)) for s in (1, 1, 2)]
        with torch.random.fork_rng(devices=[]):
            forked = torch.rand(4)
        first = torch.rand(4)
        torch.set_rng_state(state)
        again = torch.rand(4)
    assert own[0].tolist() == own[1].tolist() != own[2].tolist()
    assert forked.tolist() == first.tolist() == again.tolist()


@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize("vary", [True, False])
def test_checkpoint_around_dropout(pair, reentrant, vary):
    def block(x):
        return F.dropout(F.dropout(x.sin()).exp() * torch.rand(x.shape, device=x.device))

    def gradient(run):
        torch.manual_seed(3)
        x = amonarch.distribute(torch.linspace(-1, 1, 64), pair).requires_grad_()
        with pair.activate(), pair.vary_rng("dp") if vary else contextlib.nullcontext():
            y = run(run(x))
        y.sum().backward()
        return amonarch.fetch_all(x.grad).result()

    plain = gradient(block)
    assert_same(gradient(lambda x: checkpoint(block, x, use_reentrant=reentrant)), plain)
    assert torch.equal(*plain) != vary


@pytest.mark.parametrize("reentrant", [True, False])
def test_a_recomputation_whose_seeds_are_forgotten_is_right_or_refused(
    pair, reentrant, monkeypatch
):
    def gradient(vary, later):
        x = amonarch.distribute(torch.ones(64), pair).requires_grad_()
        with pair.activate():
            with pair.vary_rng("dp") if vary else contextlib.nullcontext():
                y = checkpoint(F.dropout, x, use_reentrant=reentrant)
            for _ in range(later):
                torch.rand(1)
            total = y.sum()
            total.register_hook(lambda grad: grad + 0 * torch.rand(()))  # a new draw
            total.backward()
        assert_same(*(amonarch.fetch_all(t).result() for t in (x.grad, y.detach())))

    monkeypatch.setattr(rng, "_REMEMBERED", 4)
    monkeypatch.setattr(rng, "forward_seeds", rng._ForwardSeeds())
    gradient(vary=False, later=20)
    gradient(vary=True, later=2)
    with pytest.raises(amonarch.UsageError, match=r"no longer knows which vary_rng"):
        gradient(vary=True, later=20)
    gradient(vary=True, later=0)


def test_seeds_that_agree_in_their_low_32_bits_give_different_numbers(one):
    seeds = torch.empty(1000, dtype=torch.int64).random_(generator=torch.manual_seed(731))
    values, counts = (seeds % 2**32).unique(return_counts=True)
    twins = (seeds % 2**32 == values[counts > 1]).nonzero().flatten().tolist()
    function = amonarch.remote(lambda: torch.rand(8), propagate=lambda: torch.empty(8))
    for drawn in (lambda: torch.rand(8), function, amonarch.compile(lambda: torch.rand(8))):
        results = []
        for position in twins:
            torch.empty(position, dtype=torch.int64).random_(generator=torch.manual_seed(731))
            with one.activate():
                results.append(drawn())
        first, second = amonarch.inspect(results)
        assert not torch.equal(first, second)
