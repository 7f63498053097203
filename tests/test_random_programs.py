"""Random programs agree with a model of the ranks. `make soak` runs many more."""

import gc
from collections import Counter
from pathlib import Path

import pytest
import torch
from random_programs import thresholds
from random_programs.checking import Checker, Mismatch, shrink
from random_programs.machine import STEPS, programs
from random_programs.model import FOLDS
from support import fail_on

import amonarch
from amonarch.movement import transfers

KEPT = sorted((Path(__file__).parent / "random_programs" / "kept").glob("*.txt"))

pytestmark = pytest.mark.leaves_failures  # the model says which of them a program must see


@pytest.fixture(scope="module")
def checker(shared_mesh):
    if shared_mesh.device.type != "cpu":
        pytest.skip("the model has the CPU's errors")
    checker = Checker(shared_mesh)
    gc.freeze()  # so that the search for leaks need not visit all of torch
    yield checker
    gc.unfreeze()


def check_all(checker, count, seed, arguments="FILE"):
    for program in programs(count, seed=seed):
        try:
            checker.check(program.source)
        except Mismatch as error:
            error.add_note(
                f'To shrink it, save it and run `make soak ARGS="{arguments}"`:\n{program.source}'
            )
            raise


def test_random_programs_agree_with_the_model(checker):
    check_all(checker, 40, seed=0)
    assert checker.counts["runs compared to the end"] > 100
    assert checker.counts["raised RemoteException"] and checker.counts["replay, third or later"]


def test_they_agree_on_the_paths_of_large_tensors(checker):
    before = checker.counts["runs compared to the end"]
    usual = thresholds.apply(checker.mesh)
    try:
        check_all(checker, 10, seed=1, arguments="FILE --low-thresholds")
    finally:
        thresholds.apply(checker.mesh, usual)
    assert checker.counts["runs compared to the end"] > before + 20


def test_no_kind_of_step_is_starved():
    counts = Counter(kind for program in programs(200, seed=0) for kind in program.kinds)
    assert all(counts[kind] for kind in (*STEPS, *(f"reduce: {fold}" for fold in FOLDS)))


@pytest.mark.parametrize("path", KEPT, ids=lambda path: path.stem)
def test_a_program_that_once_failed(checker, path):
    before = checker.counts["runs compared to the end"]
    checker.check(path.read_text())
    assert checker.counts["runs compared to the end"] == before + 3


def test_a_planted_fault_is_found_and_shrunk(checker, monkeypatch):
    def kind_of_mismatch(source):
        try:
            checker.check(source, modes=["eager"])
        except Mismatch as error:
            return error.kind

    move = transfers.move
    monkeypatch.setattr(transfers, "move", lambda *args: [t.flip(0) for t in move(*args)])
    needed = ["t0 = spread(dp0, (2,), torch.int64, 0)", "t2 = t0.to_mesh(dp1)"]
    source = "\n".join([needed[0], "t1 = t0.neg()", needed[1], "t2.add_(1)"])
    assert kind_of_mismatch(source) == "eager: wrong value"
    assert shrink(source, kind_of_mismatch) == "\n".join(needed)


def test_a_tensor_that_is_left_behind_is_found(checker, monkeypatch):
    held = []
    monkeypatch.setattr(amonarch.Tensor, "drop", lambda tensor: held.append(tensor))
    with pytest.raises(Mismatch, match="tensors are left"):
        Checker(checker.mesh).check("fresh((2,), torch.int64, 0).drop()")


async def test_results_of_a_failed_function_alias_each_other_as_promised(pair):
    def whole_and_half(tensor):
        whole = tensor.clone()
        return whole, whole[2:]

    x = amonarch.distribute(torch.arange(4.0), pair)
    whole, half = amonarch.remote(whole_and_half, propagate="mocked")(fail_on(0, x))
    with pytest.raises(amonarch.RemoteException):
        await half
    whole.copy_(x)
    half.neg_()
    assert (await amonarch.fetch_shard(whole)).tolist() == [0, 1, -2, -3]
