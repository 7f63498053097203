"""What torch's op samples miss, for the conformance of global tensors."""

import functools
import itertools

import torch
import torch.nn.functional as F

#: By name, a function and its arguments. Gradients are taken of those that are floats.
EXTRAS = {}
#: Those that torch itself rejects with other strides.
FIXED_STRIDES = {"experts", "write.flat"}
_generator = torch.Generator().manual_seed(0)


def floats(*shape):
    return torch.randn(shape, generator=_generator)


def below(limit, *shape):
    return torch.randint(limit, shape, generator=_generator)


def extra(*args):
    def register(function):
        EXTRAS[function.__name__] = function, args
        return function

    return register


def cross_entropy(logits, target, weight, *, weighted, **options):
    return F.cross_entropy(logits, target, weight.detach() if weighted else None, **options)


TARGETS = {
    "rows": (floats(5, 7), torch.tensor([-100, 6, 0, -100, 3]), -100),
    "pixels": (floats(3, 7, 2, 3), below(7, 3, 2, 3), 4),
    "unlabelled": (floats(2, 7), torch.tensor([1, 1]), 1),
}
for _kind, _reduction, _weighted, _smoothing in itertools.product(
    TARGETS, ("mean", "sum", "none"), (False, True), (0, 0.1)
):
    _logits, _target, _ignored = TARGETS[_kind]
    _options = {"reduction": _reduction, "ignore_index": _ignored, "label_smoothing": _smoothing}
    if _kind == "rows" or (_reduction == "mean" and _weighted == bool(_smoothing)):
        EXTRAS[f"cross_entropy.{_kind}.{_reduction}.{_weighted}.{_smoothing}"] = (
            functools.partial(cross_entropy, weighted=_weighted, **_options),
            (_logits, _target, floats(7).abs()),
        )

WRITES = {
    "column": lambda x, y: x[..., 3].zero_(),
    "rows": lambda x, y: x[1:3].fill_(2),
    "every_second": lambda x, y: x[::2].mul_(y[::2]),
    "transposed": lambda x, y: x.t().add_(y.t()),
    "flat": lambda x, y: x.view(-1)[3:17].sub_(y.view(-1)[:14]),
    "diagonal": lambda x, y: x.diagonal().copy_(y[0]),
    "chunk": lambda x, y: x.detach().chunk(2, 1)[1].neg_(),
    "unbound": lambda x, y: x.detach().unbind()[4].copy_(y[1].detach()),
    "mask": lambda x, y: x.__setitem__(y > 0, 1.5),
    "indices": lambda x, y: x.__setitem__(torch.tensor([4, 0]), y[:2]),
    "view_of_view": lambda x, y: x[1:][:, 1:].t()[0].relu_(),
    "number": lambda x, y: x.fill_(3),
}


def written(write, x, y):
    """Views that were taken before the write must show it too."""
    x = x * 1
    earlier = x[1:], x.t(), x[:, 3]
    write(x, y)
    return x, *earlier


for _name, _write in WRITES.items():
    EXTRAS[f"write.{_name}"] = functools.partial(written, _write), (floats(5, 4), floats(5, 4))


@extra(floats(11, 3, 4), floats(6, 4), floats(6))
def rows_as_tokens(x, weight, bias):
    return F.linear(x.flatten(0, 1), weight, bias).view(11, 3, 2, 3).sum(1)


@extra(floats(1, 3, 4), floats(6, 4))
def fewer_rows_than_ranks(x, weight):
    y = F.linear(x, weight)
    return y, y.squeeze(0), y.mean(), y.flatten().max()


@extra(floats(3, 5, 2, 4), floats(3, 5, 2, 4))
def heads_folded_into_the_batch(query, key):
    scores = query.flatten(0, 1) @ key.flatten(0, 1).mT
    return scores, scores.sum(0), scores.view(3, 5, 4), (query @ key.mT).softmax(-1)


def grouped_attention(query, key, value, mask):
    return F.scaled_dot_product_attention(query, key, value, mask, enable_gqa=True)


for _heads, _groups in ((9, 3), (4, 2), (3, 1)):
    _keys = floats(3, _groups, 2, 4), floats(3, _groups, 2, 4)
    _mask = torch.tensor([True, False, True] * 4).view(3, 1, 2, 2) | torch.eye(2).bool()
    EXTRAS[f"attention.{_heads}.{_groups}"] = (
        grouped_attention,
        (floats(3, _heads, 2, 4), *_keys, _mask),
    )


@extra(floats(5, 3, 2, 3) + 10, floats(3), floats(3), floats(3), floats(3).abs())
def batch_norm_in_training(x, weight, bias, mean, variance):
    mean, variance = mean.detach().clone(), variance.detach().clone()
    return F.batch_norm(x, mean, variance, weight, bias, training=True), mean, variance


@extra(floats(7, 8), floats(3, 16, 8), torch.tensor([2, 2, 7], dtype=torch.int32))
def experts(tokens, weights, offsets):
    return F.grouped_mm(tokens, weights.mT, offs=offsets)


@extra(below(7, 3, 4), floats(7, 5))
def embedding_with_padding(indices, table):
    return F.embedding(indices, table, padding_idx=2)


@extra(torch.tensor([[1, 3, 3], [torch.nan, 5, torch.nan], [-torch.inf] * 3]))
def ties_and_nans(x):
    x = x.detach()
    both = [(x.argmax(d), *x.min(d), x.amax(d), x.logsumexp(d), x.softmax(d)) for d in (0, 1)]
    return both, x.max(), x.isnan().any(), x.isinf().all(1)


@extra(floats(3, 2), floats(3, 2))
def scaled_by_extremes(x, y):
    x, y = x.detach(), y.detach()
    return x * 2, x * torch.inf, x / 2, x / 0, x.add(y, alpha=torch.inf), x.long(), x + 1


@extra(floats(5, 3), floats(3), floats(2, 2))
def total_norms(*tensors):
    orders = (2, 1, 0.5, torch.inf, -torch.inf)
    return [torch.nn.utils.get_total_norm(tensors, p, foreach=f) for p in orders for f in (1, 0)]


@extra(floats(5, 3), floats(5).index_fill(0, torch.tensor(4), torch.inf))
def unscaled(*gradients):
    gradients = [gradient.detach().clone() for gradient in gradients]
    found = [gradients[0].new_zeros(()) for _ in range(2)]
    half = gradients[0].new_full((), 0.5)
    torch._amp_foreach_non_finite_check_and_unscale_(gradients[:1], found[0], half)
    torch._amp_foreach_non_finite_check_and_unscale_(gradients, found[1], half)
    return gradients, found


def stepped(kind, options, *tensors):
    parameters = [tensor.detach().clone().requires_grad_() for tensor in tensors[::2]]
    optimizer = getattr(torch.optim, kind)(parameters, lr=0.1, **options)
    for parameter, gradient in zip(parameters, tensors[1::2], strict=True):
        parameter.grad = gradient.detach().clone()
    optimizer.step()
    optimizer.step()
    return [parameter.detach() for parameter in parameters]


for _kind, _way in itertools.product(("AdamW", "SGD", "Adagrad"), ("foreach", "fused")):
    _options = {_way: True, "weight_decay": 0.1} | ({"momentum": 0.9} if _kind == "SGD" else {})
    EXTRAS[f"optimizer.{_kind}.{_way}"] = (
        functools.partial(stepped, _kind, _options),
        (floats(5, 2), floats(5, 2), floats(3), floats(3)),
    )
