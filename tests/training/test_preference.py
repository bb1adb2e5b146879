import math
from pathlib import Path

import pytest
import torch

import zoo
from support import assert_close, build_tiny_model, get_losses, oracle, raises_zoo_error
from support.datasets import prepare_run
from zoo.data.records import parse_preference
from zoo_plugins.training.preference import DPO

TEXT_ROWS = [
    {"prompt": "The sky is", "chosen": " blue.", "rejected": " green and very loud."},
    {"prompt": "Two and two make", "chosen": " four, of course.", "rejected": " five."},
]
CHAT_ROWS = [
    {
        name: [{"role": "user" if name == "prompt" else "assistant", "content": text.strip()}]
        for name, text in row.items()
    }
    for row in TEXT_ROWS
]
ARITHMETIC_ROWS = [{"prompt": f"{number}?", "chosen": " yes", "rejected": " no"} for number in range(40)]


@pytest.mark.parametrize("rows", [TEXT_ROWS, CHAT_ROWS], ids=["text", "chat"])
def test_loss_and_gradients_match_trl(rows, pretrained):
    import datasets
    import trl

    sizes = {"vocab_size": 49152, "hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    for name in ("reference", "policy"):
        oracle.create_random_model("llama", name, num_hidden_layers=1, **sizes)
        pretrained("smollm2-135m-instruct").tokenizer.save(Path(name))
    config = trl.DPOConfig("trl", beta=0.3, use_cpu=True, bf16=False, activation_checkpointing=False, report_to=[])
    trl_trainer = trl.DPOTrainer(
        oracle.open_model("policy"),
        oracle.open_model("reference"),
        config,
        train_dataset=datasets.Dataset.from_list(rows),
        processing_class=oracle.transformers.AutoTokenizer.from_pretrained("policy"),
    )
    expected_loss = trl_trainer.compute_loss(
        trl_trainer.model, trl_trainer.data_collator(list(trl_trainer.train_dataset))
    )
    expected_loss.backward()

    setup = prepare_run(zoo.load("reference"), rows, rows, trainer="dpo", chat_template=rows is CHAT_ROWS)
    batch = setup.train_dataset.get_training_batch(0, len(rows), 0)
    trainer = DPO(setup.model, beta=0.3)
    policy = zoo.load("policy")
    loss = trainer(policy, batch) / trainer.count_loss_terms(batch)
    loss.backward()
    assert loss.item() == pytest.approx(expected_loss.item(), abs=1e-5) and abs(loss.item() - math.log(2)) > 0.01
    gradients = {address: tensor.grad for address, tensor in policy.tensors().items()}
    gradients_by_name = zoo.Registry().create_part("family", "llama").build_state_dict(gradients, policy)
    assert_close(gradients_by_name, {name: tensor.grad for name, tensor in trl_trainer.model.named_parameters()})


@pytest.mark.parametrize("lora", [False, True])
def test_training_starts_at_log_2_despite_dropout_and_learns_the_preference(lora):
    build_tiny_model(drop_rate=0.2).save("base")
    result = zoo.train("base", ARITHMETIC_ROWS, "run", trainer="dpo", lora=lora, steps=8, batch_size=4, lr=0.01)
    assert get_losses(result)[0] == pytest.approx(math.log(2), abs=1e-5)
    assert result.val_metric < 0.4
    pairs = [(list(b"77?"), list(answer)) for answer in (b" yes\n", b" no\n")]
    margins = []
    for name in ("base", "run"):
        chosen, rejected = zoo.likelihoods(zoo.load(name), pairs)
        margins.append(chosen.logprob - rejected.logprob)
    assert margins[1] > margins[0] + 5


def test_reference_model_shares_the_frozen_weights_under_lora():
    model = build_tiny_model()
    for lora in (False, True):
        reference_weight = DPO(model, lora).get_reference_model().tensors()["embedding.weight"]
        assert (reference_weight is model.tensors()["embedding.weight"]) == lora
        assert torch.equal(reference_weight, model.tensors()["embedding.weight"])


@pytest.mark.parametrize("row", [TEXT_ROWS[0], CHAT_ROWS[0]], ids=["text", "chat"])
def test_implicit_prompt_is_the_common_prefix(row):
    implicit_row = {side: row["prompt"] + row[side] for side in ("chosen", "rejected")}
    assert parse_preference(zoo.Row("row 1", implicit_row)) == parse_preference(zoo.Row("row 1", row))


def test_missing_column_is_reported_with_its_row():
    with raises_zoo_error('row 1: .*there is no column "rejected"'):
        zoo.train(build_tiny_model(), [{"prompt": "a", "chosen": "b"}], trainer="dpo")
