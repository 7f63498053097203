"""A controller that takes itself to have no GPU drives a real one, and matches local CUDA torch.

Each case runs in a process of its own, since support for stand-ins stays once it is installed.
"""

import pytest
from support import ROOT, run_script

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(300)]

PRELUDE = f"""
import contextlib, copy, os, sys
import torch, torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint
sys.path.insert(0, {str(ROOT / "examples")!r})
from amonarch.demo.gpt import GPT, Config, next_token_loss
import amonarch
from amonarch.fake_cuda import support
from amonarch.api.worlds import StandInTensor

def compare(run, **tolerance):
    "`run()` makes its inputs on the CPU and moves them itself."
    def seeded():
        torch.manual_seed(0)
        return run()

    expected = [tensor.detach().cpu() for tensor in seeded()]
    support.forced = True
    with amonarch.local_mesh(gpu=1, device="cuda") as mesh, mesh.activate():
        handles = seeded()
        assert all(type(handle) is StandInTensor and handle.is_cuda for handle in handles)
        torch.testing.assert_close(amonarch.inspect(handles), expected, **tolerance)
    # Real CUDA tensors are not disturbed.
    torch.testing.assert_close([t.detach().cpu() for t in seeded()], expected, **tolerance)

local = amonarch.no_mesh.activate
"""

TRAINING = """
def run():
    results = []
    for options in ({"fused": True}, {"foreach": True}):
        with local():
            torch.manual_seed(0)
            model, batch = GPT(Config(vocabulary=64, width=128)), torch.randint(64, (8, 33))
        model, batch = model.cuda(), batch.to("cuda")
        optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3, **options)
        for _ in range(8):
            optimizer.zero_grad()
            with torch.autocast("cuda", torch.bfloat16):
                logits = checkpoint(model, batch[:, :-1], use_reentrant=False)
                loss = next_token_loss(logits, batch)
            assert (logits.dtype, loss.dtype) == (torch.bfloat16, torch.float32)
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            results.append(loss.detach())
        assert results[-1].item() < 0.8 * results[-8].item()
    return results

compare(run, rtol=0.02, atol=0.02)
"""

ATTENTION = """
def run():
    results = []
    for dtype, width, masked, backend in [
        (torch.bfloat16, 64, False, None),
        (torch.float16, 20, False, None),
        (torch.float32, 32, False, None),
        (torch.bfloat16, 64, True, None),
        (torch.float32, 6, True, None),
        (torch.bfloat16, 64, False, SDPBackend.CUDNN_ATTENTION),
    ]:
        with local():
            generator = torch.Generator().manual_seed(width)
            inputs = torch.randn(4, 2, 4, 19, width, generator=generator).to(dtype)
            mask = torch.rand(19, 19, generator=generator).add(torch.eye(19)) > 0.5
        *qkv, weights = [tensor.cuda().requires_grad_() for tensor in inputs]
        options = {"attn_mask": mask.cuda()} if masked else {"is_causal": True}
        with sdpa_kernel(backend) if backend else contextlib.nullcontext():
            mixed = F.scaled_dot_product_attention(*qkv, **options)
        results += [mixed.detach(), *torch.autograd.grad(mixed, qkv, weights.detach())]
    return results

compare(run, rtol=0.03, atol=0.03)
"""

RANDOM = """
def run():
    "Draws differ from local torch's, so this compares what must hold for any of them."
    weight = torch.nn.init.trunc_normal_(torch.empty(1 << 20, device="cuda"), a=-1, b=1)
    results = [weight.std(), weight.abs().max()]
    for dtype in (torch.bfloat16, torch.float32):
        q = torch.randn(1, 2, 64, 64, device="cuda", dtype=dtype)
        v = torch.eye(64, device="cuda", dtype=dtype).repeat(1, 2, 1, 1).requires_grad_()
        attend = lambda v: F.dropout(F.scaled_dot_product_attention(q, q, v, dropout_p=0.5), 0.5)
        mixed = checkpoint(attend, v, use_reentrant=False)
        (grad,) = torch.autograd.grad(mixed.sum(), v)
        # The result is linear in v, so these agree only if backward drew the same masks.
        results.append((grad * v).float().sum() / mixed.float().sum())
    return [result.detach() for result in results]

compare(run, rtol=0.02, atol=0)
"""


@pytest.mark.parametrize("case", ["TRAINING", "ATTENTION", "RANDOM"])
def test_stand_ins_on_a_real_gpu_match_local_cuda(tmp_path, case):
    result = run_script(tmp_path, PRELUDE + globals()[case])
    assert result.returncode == 0, result.stderr


def test_mock_cuda_leaves_a_real_gpu_as_it_was(tmp_path):
    script = """
    import torch
    from amonarch.api.mock_cuda import mock_cuda

    def product():
        with torch.autocast("cuda"):
            return torch.nn.Linear(4, 4).cuda()(torch.ones(4, 4, device="cuda"))

    with mock_cuda():
        assert product().dtype == torch.float16 and torch.empty(1 << 50, device="cuda").is_cuda
    assert torch.cuda.memory_allocated() == 0
    assert product().dtype == torch.float16 and product().isfinite().all().item()
    """
    result = run_script(tmp_path, script)
    assert result.returncode == 0, result.stderr
