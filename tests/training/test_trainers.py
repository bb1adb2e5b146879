"""The trainer interface, from a custom trainer to its saved parameters, and the built-in trainers."""

import random
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import zoo
from support import ARITHMETIC_CORPUS, TINY, assert_same_weights, build_tiny_model, get_losses, raises_zoo_error
from support.training import PAIRS, create_interrupt
from zoo.interfaces.training import IGNORE_INDEX
from zoo_plugins.training.distillation import Distill
from zoo_plugins.training.language_modeling import LanguageModeling

OPTIONS = {"steps": 12, "batch_size": 4, "block_size": 32, "eval_every": 3, "eval_tokens": 128, "lr": 0.01}


class RewardTrainer(zoo.Trainer):
    """Raises the probability of one token everywhere, which makes the next-token loss worse at every step."""

    def loss(self, model, hidden, batch):
        return -model.head(hidden).log_softmax(-1)[..., ord("!")][batch.scored].sum()


class ProbeTrainer(zoo.Trainer):
    """Regresses each row's first token id from its last hidden state. Its metric is lowest at the second validation."""

    def __init__(self, model, steps):
        super().__init__()
        self.steps = steps
        self.probe = nn.Linear(model.variant["emb_dim"], 1)
        self.register_buffer("row_count", torch.zeros((), dtype=torch.long))

    def loss(self, model, hidden, batch):
        self.row_count += len(batch.ids)
        return (self.probe(hidden[:, -1])[:, 0] - batch.ids[:, 0] / 100).square().sum()

    def count_loss_terms(self, batch):
        return len(batch.ids)

    def compute_validation_metric(self, model, batch):
        assert not self.training
        assert not torch.is_grad_enabled()
        return abs(int(self.row_count) - 24) * len(batch.ids)


def create_batch():
    ids = torch.randint(256, (3, 41))
    return zoo.Batch(ids[:, :-1], ids[:, 1:].masked_fill(torch.arange(40) >= torch.tensor([[40], [25], [31]]), -100))


def test_trainer_without_a_metric_keeps_the_last_step():
    result = zoo.train(build_tiny_model(), ARITHMETIC_CORPUS, "run", trainer=RewardTrainer, save_every=4, **OPTIONS)
    validation_losses = [line["val_loss"] for line in result.history if "val_loss" in line]
    assert validation_losses[-1] > validation_losses[0]
    assert (result.best_step, result.val_loss, result.val_metric) == (12, validation_losses[-1], None)
    assert result.model(torch.tensor([[1, 2]])).softmax(-1)[0, -1, ord("!")] > 0.5
    assert_same_weights("run", result.model)


def test_patience_requires_a_validation_metric():
    with raises_zoo_error("patience=2 requires a validation metric"):
        zoo.train(build_tiny_model(), ARITHMETIC_CORPUS, "run", trainer=RewardTrainer, patience=2)
    assert not Path("run").exists()


def test_metric_of_the_trainer_selects_the_model_and_the_trainer_that_are_returned_and_saved():
    result = zoo.train(build_tiny_model(), ARITHMETIC_CORPUS, "run", trainer=ProbeTrainer, **OPTIONS)
    assert [line["val_metric"] for line in result.history if "val_metric" in line] == [12, 0, 12, 24]
    assert (result.best_step, result.val_metric, int(result.trainer.row_count)) == (6, 0, 24)
    assert_same_weights("run", result.model)
    loaded_trainer = zoo.load_trainer("run", trainer_class=ProbeTrainer)
    torch.testing.assert_close(loaded_trainer.state_dict(), result.trainer.state_dict(), atol=0, rtol=0)
    assert loaded_trainer.steps == result.trainer.steps == 12


def test_load_trainer_names_the_missing_class_and_tensors():
    zoo.train(build_tiny_model(), ARITHMETIC_CORPUS, "run", trainer=ProbeTrainer, **OPTIONS | {"steps": 1})
    with raises_zoo_error("Pass it as trainer_class"):
        zoo.load_trainer("run")
    with raises_zoo_error(r"does not fit the trainer in: probe\.bias"):
        zoo.load_trainer("run", trainer_class=RewardTrainer)


def test_parameters_and_buffers_of_the_trainer_resume():
    expected = zoo.train(build_tiny_model(), ARITHMETIC_CORPUS, trainer=ProbeTrainer, **OPTIONS)
    options = OPTIONS | {"trainer": ProbeTrainer, "resume": True}
    with pytest.raises(KeyboardInterrupt):
        zoo.train(build_tiny_model(), ARITHMETIC_CORPUS, "run", loggers=[create_interrupt(8)], **options)
    actual = zoo.train(build_tiny_model(), ARITHMETIC_CORPUS, "run", **options)
    assert get_losses(actual) == get_losses(expected)
    torch.testing.assert_close(actual.trainer.state_dict(), expected.trainer.state_dict(), atol=0, rtol=0)


def test_loss_is_divided_by_count_loss_terms():
    class RowCountingTrainer(LanguageModeling):
        def count_loss_terms(self, batch):
            return len(batch.ids)

    options = OPTIONS | {"steps": 1, "micro_batch_size": 3}
    [token_loss] = get_losses(zoo.train(build_tiny_model(), ARITHMETIC_CORPUS, **options))
    [row_loss] = get_losses(zoo.train(build_tiny_model(), ARITHMETIC_CORPUS, trainer=RowCountingTrainer, **options))
    assert row_loss == pytest.approx(32 * token_loss)


def test_best_weights_are_kept_and_patience_stops_the_run():
    noise = "".join(random.Random(0).choices("0123456789 ", k=300))
    result = zoo.train(zoo.build(**TINY), noise, "run", steps=500, lr=0.01, eval_every=10, patience=3, warmup=0)
    validation_losses = {line["step"]: line["val_loss"] for line in result.history if "val_loss" in line}
    assert result.val_loss == min(validation_losses.values()) == validation_losses[result.best_step]
    assert result.steps == result.best_step + 30
    assert_same_weights("run", result.model)
    assert zoo.evaluate("run", noise[270:])["loss"] == pytest.approx(result.val_loss, abs=1e-4)


@pytest.mark.parametrize("static_shapes", [False, True])
def test_z_loss_adds_the_squared_log_partition_function(static_shapes, monkeypatch):
    monkeypatch.setattr("zoo.evaluation.losses.requires_static_shapes", lambda tensor: static_shapes)
    model = build_tiny_model()
    batch = create_batch()
    logits = model(batch.ids)[batch.scored]
    expected = F.cross_entropy(logits, batch.targets[batch.scored], reduction="sum")
    expected = expected + 0.1 * logits.exp().sum(-1).log().square().sum()
    actual = LanguageModeling(z_loss=0.1)(model, batch)
    torch.testing.assert_close(actual, expected)
    gradients = [torch.autograd.grad(loss, list(model.parameters())) for loss in (actual, expected)]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("static_shapes", [False, True])
def test_hidden_state_loss_is_the_error_of_the_projected_states(static_shapes, monkeypatch):
    monkeypatch.setattr("zoo.evaluation.losses.requires_static_shapes", lambda tensor: static_shapes)
    student = build_tiny_model()
    teacher = build_tiny_model(seed=1, emb_dim=16)
    batch = create_batch()
    trainer = Distill(student, teacher, hidden=2.0, labels=0.0)

    is_scored = batch.targets != IGNORE_INDEX
    student_hidden = student.compute_hidden_states(batch.ids)[is_scored]
    teacher_hidden = teacher.compute_hidden_states(batch.ids)[is_scored]
    squared_error = F.mse_loss(trainer.projection(student_hidden), F.layer_norm(teacher_hidden, [16]), reduction="sum")
    teacher_probabilities = teacher.head(teacher_hidden).softmax(-1)
    divergence = F.kl_div(student.head(student_hidden).log_softmax(-1), teacher_probabilities, reduction="sum")
    torch.testing.assert_close(trainer(student, batch), divergence + 2.0 * squared_error / 16)


def test_distillation_selects_the_step_by_the_distillation_loss():
    result = zoo.distill(build_tiny_model(), build_tiny_model(seed=1), PAIRS, labels=0.0, **OPTIONS)
    lines = [line for line in result.history if "val_metric" in line]
    assert result.best_step == min(lines, key=lambda line: line["val_metric"])["step"]
    assert result.val_metric < 1 < result.val_loss
