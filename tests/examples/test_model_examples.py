"""The examples that train a transformers model."""

import finetune_hf
import grpo
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig


@pytest.mark.slow
async def test_finetuning_through_the_loss_of_a_worker_equals_one_process(tmp_path, capsys):
    torch.manual_seed(0)
    base, tuned = str(tmp_path / "base"), str(tmp_path / "tuned")
    (tokenizer := AutoTokenizer.from_pretrained(finetune_hf.MODEL)).save_pretrained(base)
    sizes = {"hidden_size": 12, "intermediate_size": 10, "num_attention_heads": 3}
    config = LlamaConfig(vocab_size=len(tokenizer), num_hidden_layers=2, **sizes)
    (local := AutoModelForCausalLM.from_config(config)).save_pretrained(base)
    optimizer, expected = torch.optim.AdamW(local.parameters(), lr=5e-5), []
    for batch in finetune_hf.make_batches(base, 4):
        (loss := local(**batch).loss).backward()
        torch.nn.utils.clip_grad_norm_(local.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        expected.append(loss.item())
    assert await finetune_hf.main(base, tuned) == pytest.approx(expected, rel=1e-5)
    assert "Rank 3 is lost" in capsys.readouterr().out
    exported = AutoModelForCausalLM.from_pretrained(tuned)
    torch.testing.assert_close(exported.state_dict(), local.state_dict(), rtol=0, atol=2e-6)


@pytest.mark.slow
@pytest.mark.needs_values("it samples until the device says to stop")
async def test_the_reward_rises(mesh):
    history = await grpo.train(mesh.rename(dp="role", tp="gpu"))
    assert history[0] < 0.3 and history[-1] > 0.7
