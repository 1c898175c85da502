"""Trainer, Accelerate and Lightning across the ranks of a job."""

import pytest
from jobs import free_port, script, start, torchrun
from support import finish_script, script_result

full = pytest.mark.full
KINDS = pytest.mark.parametrize("kind", ["ddp", "fsdp"])


@pytest.mark.parametrize("kind", [pytest.param("ddp", marks=full), "fsdp"])
def test_accelerate_and_trainer(kind, tmp_path):
    finish_script(torchrun(2, "-m", "ranks.with_transformers", tmp_path, kind))


@full
@KINDS
def test_lightning_under_torchrun(kind, tmp_path):
    finish_script(torchrun(2, "-m", "ranks.with_lightning", tmp_path, kind, 2))


@full
@KINDS
def test_lightning_starts_its_own_ranks(kind, tmp_path):
    finish_script(start("-m", "ranks.with_lightning", tmp_path, kind, 2, MASTER_PORT=free_port()))


def test_accelerate_says_why_it_stops():
    source = """
        import accelerate, pytest
        with pytest.raises(RuntimeError, match="would train a copy of its own"):
            accelerate.Accelerator()
        print(1)
    """
    assert script_result(source, WORLD_SIZE=2, RANK=0, LOCAL_RANK=0)


@full
def test_the_cpu_mode_trains_on_the_device_without_an_adapter(tmp_path):
    source = f"""
        import accelerate, transformers
        dist.init_process_group("tpu_dist")

        def assert_one_model(model):
            weights = torch.cat([p.detach().flatten() for p in model.parameters()])
            assert weights.is_tpu
            both = weights.new_empty(2, len(weights))
            dist.all_gather_into_tensor(both, weights)
            assert torch.equal(*both)

        torch.manual_seed(dist.get_rank())
        accelerator, layer = accelerate.Accelerator(cpu=True), torch.nn.Linear(3, 1)
        layer, optimizer = accelerator.prepare(layer, torch.optim.SGD(layer.parameters(), 1))
        accelerator.backward(layer(torch.randn(3).to(accelerator.device)).sum())
        optimizer.step()
        assert_one_model(layer)

        config = transformers.GPT2Config(n_layer=1, n_embd=8, n_head=1, vocab_size=9)
        model = transformers.GPT2LMHeadModel(config)
        data = [dict(input_ids=x, labels=x) for x in torch.randint(9, (16, 5))]
        arguments = transformers.TrainingArguments(
            "{tmp_path}", per_device_train_batch_size=2, num_train_epochs=1, save_strategy="no",
            use_cpu=True,
        )
        assert transformers.Trainer(model, arguments, train_dataset=data).train().global_step == 4
        assert_one_model(model)
    """
    settings = {"ACCELERATE_TORCH_DEVICE": "tpu"}
    finish_script(torchrun(2, script(tmp_path, source), **settings))
