"""Random programs on global tensors, whose model is the same program on one device.

They are mostly views and writes, since those are where a part could lose touch with its whole.
Values are small whole numbers, so results are exact. To run those of the seeds 0 to 999:

    python tests/random_programs/global_programs.py 0 1000
"""

import contextlib
import random
import sys

import torch

import amonarch
from amonarch.movement.parts import mask_padding

MODES = ("eager", "coalescing", "compile")
_INPUTS = 3

_VIEWS = (
    *("{a}.select({d}, {i})", "{a}.narrow({d}, {i}, {n})", "{a}.transpose({d}, {e})"),
    *("{a}.view(-1)", "{a}.view(2, -1)", "{a}.view(-1, 3)", "{a}.unsqueeze({d})", "{a}.squeeze()"),
    *("{a}.diagonal()", "{a}.chunk(2, {d})[-1]", "{a}.unbind({d})[{i}]", "{a}[..., ::2]"),
    *("{a}.detach()", "{a}.flatten({d})", "{a}.contiguous()", "{a}.as_strided(({n},), (1,))"),
)
_NEW = (
    *("{a} + {b}", "{a} * 2", "-{a}", "{a}.abs()", "{a}.sum({d})", "{a}.sum({d}, keepdim=True)"),
    *("{a}.amax({d})", "{a}.cumsum({d})", "{a}.flip({d})", "{a}.clone()", "({a} @ {a}.mT) % 7"),
    *("{a}.sign() @ {a}.sign().mT", "torch.cat([{a}, {b}], {d})", "torch.zeros_like({a})"),
    *("torch.ones({a}.shape, dtype={a}.dtype, device={a}.device)", "torch.where({a} > 0, {b}, 1)"),
    *("{a}.expand(2, *{a}.shape) + 1", "moved({a}, {dims})"),
)
_WRITES = (
    *("{a}.add_(1)", "{a}.neg_()", "{a}.zero_()", "{a}.mul_(2)", "{a}.add_({b}.clone())"),
    *("{a}.copy_({b}.clone())", "{a}.add_({b}.sum())", "{a}[{i}] = 3", "{a}.clamp_(-2, 5)"),
    *("torch.neg({a}.flip({d}), out={a})", "{a}.masked_fill_({a} > 1, -1)"),
    "torch._foreach_add_([{a}], 2)",
)


def _dims(draw, rank, names):
    return {name: draw.randrange(rank) for name in names if rank and draw.random() < 0.6}


def _copy(tensor, dims):
    return tensor.clone(memory_format=torch.contiguous_format)


def generate(seed, names, steps=24):
    """The inputs with their splits, and the source of a function of them."""
    draw = random.Random(seed)
    shapes = [[draw.randint(1, 6) for _ in range(draw.randint(1, 3))] for _ in range(_INPUTS)]
    values = torch.Generator().manual_seed(seed)
    inputs = [torch.randint(-3, 4, shape, generator=values).double() for shape in shapes]
    state = {f"t{at}": tensor.clone() for at, tensor in enumerate(inputs)}
    lines = [f"def program({', '.join(state)}):"]
    while len(lines) <= steps:
        a, b = draw.choices(list(state), k=2)
        shape = state[a].shape or (1,)
        d, e = draw.choices(range(len(shape)), k=2)
        i = draw.randrange(shape[d])
        fields = {"n": draw.randint(1, shape[d] - i), "dims": _dims(draw, state[a].dim(), names)}
        kind = draw.choice((_VIEWS, _NEW, _WRITES))
        line = draw.choice(kind).format(a=a, b=b, d=d, e=e, i=i, **fields)
        line = line if kind is _WRITES else f"t{len(state)} = {line}"
        if state[a].numel() > 200 or (".as_strided" in line and not state[a].is_contiguous()):
            continue
        with contextlib.suppress(RuntimeError, IndexError):
            exec(line, {"torch": torch, "moved": _copy}, state)
            lines.append(f"    {line}")
    lines.append(f"    return [t.clone() for t in ({', '.join(state)})]")
    return [(tensor, _dims(draw, tensor.dim(), names)) for tensor in inputs], "\n".join(lines)


def _function(source, moved):
    exec(source, space := {"torch": torch, "moved": moved})
    return space["program"]


def check(mesh, seed, modes=MODES):
    inputs, source = generate(seed, mesh.names)
    local = [tensor.clone() for tensor, _ in inputs]
    expected = _function(source, _copy)(*local), local
    program = _function(source, lambda t, dims: _copy(amonarch.shard(t, mesh, dims), dims))
    for mode in modes:
        run = amonarch.compile(program) if mode == "compile" else program
        for _ in range(3 if mode == "compile" else 1):
            given = [mask_padding(amonarch.shard(t, mesh, dims), torch.nan) for t, dims in inputs]
            block = amonarch.coalescing if mode == "coalescing" else contextlib.nullcontext
            try:
                with mesh.activate(), block():
                    results = run(*given), given
                found = amonarch.fetch(results).result()
                torch.testing.assert_close(found, expected, rtol=0, atol=0)
            except Exception as error:
                splits = [(tuple(tensor.shape), dims) for tensor, dims in inputs]
                error.add_note(f"Seed {seed}, {mode}, on {mesh}, with {splits}:\n{source}")
                raise


if __name__ == "__main__":
    first, last = map(int, sys.argv[1:3])
    with amonarch.local_mesh(dp=2, tp=2, device="cpu") as whole:
        meshes = whole, whole.flatten("dp").slice(dp=slice(0, 3)), whole.slice(dp=slice(0, 1))
        for seed in range(first, last):
            check(meshes[seed % 3], seed)
    print(f"{last - first} programs agree with one device")
