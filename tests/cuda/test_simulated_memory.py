"""The simulator's peak is that of torch's own CUDA allocator."""

import pytest
import torch
import torch.nn.functional as F
from support import call_on_all
from transformers import LlamaConfig, LlamaForCausalLM

import amonarch


def allocator_peak(statistic):
    peak = torch.cuda.memory_stats()[f"{statistic}.all.peak"]
    torch.cuda.reset_peak_memory_stats()
    return peak


def peaks_of(mesh, program, statistic="requested_bytes"):
    """Simulated and real. A first run leaves cuBLAS's workspaces, which are no tensors.

    "allocated_bytes" has the slack of whichever blocks earlier tests left in the cache.
    """
    simulator = amonarch.Simulator(**mesh.sizes)
    program(simulator.mesh)
    program(mesh)
    with mesh.activate():
        amonarch.ready(torch.zeros(())).result()
    call_on_all(mesh, allocator_peak, statistic)
    idle = call_on_all(mesh, allocator_peak, statistic)[0]
    program(mesh)
    return simulator.report().peak_memory, call_on_all(mesh, allocator_peak, statistic)[0] - idle


@pytest.mark.parametrize(
    ("options", "seq"),
    [({"fsdp": "gpu"}, 64), ({"fsdp": "gpu"}, 1024), ({"tp": "gpu"}, 1024)],
    ids=str,
)
def test_a_training_step(two, options, seq):
    sizes = {"hidden_size": 1024, "intermediate_size": 3072, "vocab_size": 4096}
    config = LlamaConfig(num_hidden_layers=3, num_attention_heads=4, **sizes)

    def train(mesh):
        with torch.device("meta"):
            model = LlamaForCausalLM(config)
        amonarch.parallelize(model, mesh, dtype=torch.bfloat16, **options)
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        splits = {"gpu": 0} if "fsdp" in options else {}
        for _ in range(2):
            tokens = amonarch.shard(torch.zeros(4, seq, dtype=torch.int64), mesh, **splits)
            with mesh.activate():
                # With a cache, transformers reads no values, which this runtime does not compute.
                F.cross_entropy(model(tokens).logits.flatten(0, 1), tokens.flatten()).backward()
                torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()
                optimizer.zero_grad()
        amonarch.ready(model).result()

    simulated, real = peaks_of(two, train, "allocated_bytes")
    print(f"simulated {simulated:,} bytes, real {real:,}")
    assert simulated == pytest.approx(real, rel=0.05)


FORMS = {
    "in place": lambda x: x.reduce_("gpu"),
    "to a new tensor": lambda x: x.reduce("gpu"),
    "in place, with gaps": lambda x: x[..., ::2].reduce_("gpu"),
    "scattered from columns": lambda x: x.transpose(1, 2).reduce("gpu", scatter=True),
    "stacked from columns": lambda x: x.transpose(1, 2).reduce("gpu", "stack"),
}


@pytest.mark.parametrize("form", FORMS)
def test_the_buffers_of_a_collective(two, form):
    def reduce(mesh):
        with mesh.activate():
            amonarch.ready(FORMS[form](torch.zeros(2, 2048, 2048, device="cuda"))).result()

    simulated, real = peaks_of(two, reduce)
    assert simulated == pytest.approx(real, rel=0.001)


@pytest.mark.parametrize("scatter", [False, True])
def test_the_buffers_in_which_float16_is_widened(eight, scatter):
    def reduce(mesh):
        with mesh.activate():
            shapes = [(3, 1 << 18), (3, 3 << 20)]
            halves = [torch.zeros(shape, dtype=torch.float16, device="cuda") for shape in shapes]
            amonarch.ready(amonarch.reduce(halves, "gpu", scatter=scatter)).result()

    simulated, real = peaks_of(eight.slice(gpu=slice(3)), reduce)
    assert simulated == pytest.approx(real, rel=0.001)
