"""`amonarch plan`, as a user runs it, on tiny configurations."""

import json

import pytest
import torch
from transformers.activations import ACT2FN

import amonarch
from amonarch.cli import main
from amonarch.planner import trials
from amonarch.planner.blueprints import Blueprint
from amonarch.planner.jobs import Choices
from amonarch.planner.script import script_for

LLAMA = {
    "model_type": "llama",
    **{"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 2},
    **{"num_attention_heads": 4, "num_key_value_heads": 2, "vocab_size": 1000},
}
GPT2 = {"model_type": "gpt2", "n_embd": 64, "n_layer": 1, "n_head": 2, "n_positions": 32}
FIXED = "--micro-batch 2 --no-recompute --no-keep-gathered"


@pytest.fixture
def plan(tmp_path, capsys):
    """Gives the exit status, and all that was printed."""

    def run(config, flags):
        (tmp_path / "config.json").write_text(json.dumps(config))
        return main(["plan", str(tmp_path), *flags.split()]), "".join(capsys.readouterr())

    return run


def best_of(result):
    status, text = result
    assert status == 0, text
    return json.loads(text.splitlines()[-1])


def test_the_search_ranks_plans_that_all_take_the_batch(plan):
    result = plan(LLAMA, "--gpus 2 --seq 64 --batch 4 --json")
    best = best_of(result)
    plans, rates = best["plans"], [each["tokens_per_second"] for each in best["plans"]]
    assert rates == sorted(rates, reverse=True) and best == plans[0] | {"plans": plans}
    for each in plans:
        assert each["dp"] * each["fsdp"] * each["tp"] == 2
        assert each["dp"] * each["fsdp"] * each["micro_batch"] * each["accumulation"] == 4
        assert each["tokens_per_second"] * each["step_ms"] == pytest.approx(4 * 64e3)
        assert each["fits"] and 0 < each["mfu"] < 1 and 0 < each["exposed_ms"] < each["step_ms"]
    for choice in ("fsdp", "tp", "micro_batch", "recompute", "keep_gathered"):
        assert len({each[choice] for each in plans}) > 1, choice
    assert "amonarch.parallelize(model, mesh, " in result[1]


@pytest.mark.parametrize(
    "choices", [Choices(2, 2, 2, 2, 5, True, False), Choices(1, 4, 1, 1, 1, False, True)], ids=str
)
def test_the_printed_program_has_the_time_and_the_memory_of_its_plan(
    choices, tmp_path, monkeypatch
):
    """It issues every micro-batch, where the plan simulates two."""
    (tmp_path / "config.json").write_text(json.dumps(LLAMA))
    blueprint, hardware = Blueprint(str(tmp_path)), amonarch.Hardware.preset("h100")
    figures = trials.run_trial(blueprint, choices, 512).figures(hardware)
    simulator, reports = amonarch.Simulator(choices.dims, placeholder=1), []
    monkeypatch.setattr(
        amonarch, "local_mesh", lambda **dims: dims == choices.dims and simulator.mesh
    )
    script = script_for(blueprint, choices, 512, 8).replace("range(3)", "range(2)")
    exec(script, {"print": lambda *_: reports.append(simulator.report())})
    assert reports[1].time - reports[0].time == pytest.approx(figures.seconds, rel=0.02)
    assert reports[1].peak_memory == pytest.approx(figures.peak, rel=0.02)
    assert sum(figures.holders.values()) == figures.peak


@pytest.mark.slow
def test_the_printed_program_trains_on_workers(plan, capsys):
    _, text = plan(LLAMA | {"hidden_size": 32}, f"--gpus 2 --seq 8 --fsdp 2 {FIXED}")
    exec(text[text.index("import torch") :], {})
    losses = [float(line.split()[1]) for line in capsys.readouterr().out.splitlines()]
    assert losses == pytest.approx([6.9] * 3, abs=0.2)  # of random tokens, among 1,000


def test_more_micro_batches_issue_no_more_commands(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(GPT2))
    blueprint = Blueprint(str(tmp_path))
    few, many = (
        trials.run_trial(blueprint, Choices(1, 2, 1, 1, count, False, False), 16)
        for count in (2, 10**6)
    )
    assert len(few.graph.tasks.work) == len(many.graph.tasks.work)


def test_the_batch_of_many_gpus_is_never_made_in_this_process(plan):
    config = GPT2 | {"n_positions": 1 << 15}
    flags = "--gpus 4096 --fsdp 8 --seq 32768 --micro-batch 1024 --recompute --no-keep-gathered"
    assert best_of(plan(config, f"{flags} --json"))["batch"] == 4096 * 1024  # a TB of tokens


def test_a_mixture_of_experts_is_charged_for_the_experts_that_a_token_uses(plan):
    def flops_per_token(used):
        config = LLAMA | {"model_type": "mixtral", "num_experts_per_tok": used}
        best = best_of(plan(config, f"--gpus 1 --seq 64 --json {FIXED}"))
        return best["mfu"] * 989e12 / best["tokens_per_second"]

    assert flops_per_token(3) - flops_per_token(2) == pytest.approx(6 * 2 * 3 * 256 * 512)


def test_mfu_counts_neither_recomputation_nor_what_ranks_repeat(plan):
    def flops_per_token(flags):
        best = best_of(plan(LLAMA, f"--gpus 3 --seq 64 --micro-batch 1 --fsdp 1 --json {flags}"))
        return best["mfu"] * 3 * 989e12 / best["tokens_per_second"]

    weights = 2 * (256 * (256 + 128 + 128 + 256) + 3 * 256 * 512) + 256 * 1000
    expected = 6 * weights + 12 * 2 * 256 * 64
    assert flops_per_token("--tp 1 --recompute") == pytest.approx(expected, rel=0.02)
    assert flops_per_token("--tp 3 --no-recompute") == pytest.approx(expected, rel=0.02)


def test_if_nothing_fits_it_says_why_and_how_many_gpus_would_do(plan):
    wide = GPT2 | {"n_embd": 12288, "n_layer": 6, "n_head": 96}
    result = plan(wide, f"--gpus 1 --seq 32 --json {FIXED}")
    best, text = best_of(result), result[1]
    assert not best["fits"] and "import torch" not in text
    assert best["memory_gb"]["optimizer state"] == pytest.approx(8 * 11.49, rel=0.01)
    assert f"fewest GPUs that would do are {best['fewest_gpus']}" in text
    for gpus, fits in ((best["fewest_gpus"], True), (best["fewest_gpus"] - 1, False)):
        flags = f"--gpus {gpus} --fsdp {gpus} --seq 32 --json {FIXED}"
        assert best_of(plan(wide, flags))["fits"] is fits


@pytest.mark.parametrize(("peak", "fits"), [(78e9, True), (81e9, False)])
def test_a_plan_leaves_room_for_cuda_and_nccl(tmp_path, peak, fits):
    """The card's nominal 80 GiB are 85.9 GB."""
    (tmp_path / "config.json").write_text(json.dumps(GPT2))
    trial = trials.run_trial(Blueprint(str(tmp_path)), Choices(1, 1, 1, 1, 1, False, False), 16)
    h100 = amonarch.Hardware.preset("h100")
    as_full = h100.replace(memory=h100.memory - peak + trial.figures(h100).peak)
    assert trial.figures(as_full).fits is fits


@pytest.mark.slow
def test_an_activation_function_keeps_what_it_keeps_in_local_torch(tmp_path):
    """GPT-2's default is several ops, which keep four tensors where a fused one keeps one."""

    def peak(name):
        config = {"activation_function": name, "n_layer": 2, "n_positions": 1024}
        (tmp_path / "config.json").write_text(json.dumps(GPT2 | config))
        choices = Choices(1, 1, 1, 1, 1, False, False)
        trial = trials.run_trial(Blueprint(str(tmp_path)), choices, 1024)
        return trial.figures(amonarch.Hardware.preset("h100")).peak

    def local(name):
        x, kept = torch.ones(1024, 256, dtype=torch.bfloat16, requires_grad=True), set()
        with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.add(t.untyped_storage()), id):
            ACT2FN[name](x)
        return sum(storage.nbytes() for storage in kept)

    more = local("gelu_new") - local("gelu_pytorch_tanh")
    assert peak("gelu_new") - peak("gelu_pytorch_tanh") == pytest.approx(2 * more, rel=0.02)
    assert local("gelu_new") == 4 * local("gelu_pytorch_tanh")


def test_it_says_when_more_gpus_would_not_help(plan):
    result = plan(GPT2 | {"n_positions": 1 << 20}, f"--gpus 8 --fsdp 8 --seq 1000000 {FIXED}")
    assert "More GPUs would not help" in result[1]


@pytest.mark.parametrize(
    ("config", "flags", "said"),
    [
        (LLAMA, "--hardware tpu", "give --hardware a100 or h100"),
        (LLAMA, "--fsdp 3 --tp 2", "--fsdp 3 times --tp 2 does not divide --gpus 8"),
        (LLAMA, "--tp 1 --batch 12", "a multiple of 8"),
        (LLAMA, "--tp 1 --batch 8 --micro-batch 2 --accumulation 2", "Make it 32"),
        (GPT2, "--batch 4", "a multiple of 8"),
        (GPT2, "--tp 2", "leave out --tp"),
        (GPT2 | {"n_positions": 8}, "", "Lower --seq"),
        (GPT2 | {"n_head": 7}, "", "config.json"),
        ({"model_type": "lama"}, "", "such as 'llama'"),
        ({"model_type": "vit"}, "", "only language models"),
        ([], "", "config.json"),
        (LLAMA | {"quantization_config": {"bits": 4}}, "", "is quantized"),
        (
            LLAMA | {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}},
            "",
            'modeling_rope_utils.py", line ',
        ),
    ],
)
def test_bad_input_is_told_what_to_do(plan, config, flags, said):
    status, text = plan(config, f"--gpus 8 --seq 16 {flags}")
    assert status == 2 and said in text and "Traceback" not in text


def test_a_missing_folder_is_named(tmp_path, capsys):
    assert main(["plan", str(tmp_path / "gone"), "--gpus", "8", "--seq", "16"]) == 2
    assert "there is no folder" in capsys.readouterr().err


@pytest.mark.parametrize(("kind", "status"), [("mine", 2), ("gpt2", 0)])
def test_a_repositorys_code_is_never_run(plan, tmp_path, kind, status):
    (tmp_path / "mine.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    classes = {"AutoConfig": "mine.Config", "AutoModelForCausalLM": "mine.Model"}
    config = GPT2 | {"model_type": kind, "auto_map": classes}
    assert plan(config, f"--gpus 1 --seq 16 {FIXED}")[0] == status
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(("asked", "used"), [("someone/kernel", None), ("eager", "eager")])
def test_a_kernel_that_the_configuration_names_is_never_fetched(plan, monkeypatch, asked, used):
    fetched = []
    monkeypatch.setattr(
        "transformers.integrations.hub_kernels.get_kernel", lambda name, **_: fetched.append(name)
    )
    status, text = plan(LLAMA | {"attn_implementation": asked}, f"--gpus 1 --seq 16 {FIXED}")
    assert (status, fetched) == (0, [])
    assert f"dtype=torch.float32, attn_implementation={used!r})" in text
