"""TRL's trainers choose the device by themselves, and have the CPU's losses."""

import pytest
from support import script_result

SOURCE = """
    import datasets, transformers, trl
    transformers.set_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    tokenizer.pad_token = tokenizer.eos_token
    config = transformers.LlamaConfig(
        vocab_size=len(tokenizer), hidden_size=16, intermediate_size=32, num_hidden_layers=1,
        num_attention_heads=2,
    )
    transformers.LlamaForCausalLM(config).save_pretrained("{folder}/model")
    prompts = ["The sky is", "Two and two make", "A cat sat on the", "Hello"]
    columns = {{
        "SFT": dict(text=[prompt + " it." for prompt in prompts]),
        "DPO": dict(prompt=prompts, chosen=[" blue."] * 4, rejected=[" not so at all."] * 4),
    }}
    arguments = trl.{kind}Config(
        "{folder}", max_steps=3, logging_steps=1, per_device_train_batch_size=2, bf16=False,
        learning_rate=1e-2, save_strategy="no", report_to=[], use_cpu={on_cpu},
    )
    data = datasets.Dataset.from_dict(columns["{kind}"])
    trainer = trl.{kind}Trainer(
        "{folder}/model", args=arguments, train_dataset=data, processing_class=tokenizer
    )
    trainer.train()
    losses = [line["loss"] for line in trainer.state.log_history if "loss" in line]
    print(json.dumps([trainer.model.device.type, losses]))
"""


@pytest.mark.parametrize("kind", ["SFT", "DPO"])
def test_training(kind, tmp_path):
    (_, expected), (device, losses) = (
        script_result(SOURCE.format(kind=kind, folder=tmp_path, on_cpu=on_cpu))
        for on_cpu in (True, False)
    )
    assert (device, len(losses)) == ("tpu", 3)
    assert losses == pytest.approx(expected, rel=1e-3)
