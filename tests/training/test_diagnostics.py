"""The problems that a run reports."""

import zoo
from support import ARITHMETIC_CORPUS, TINY, build_tiny_model
from zoo.training.diagnostics import diagnose_run


def test_flat_loss_is_reported(caplog):
    zoo.train(build_tiny_model(), ARITHMETIC_CORPUS, steps=50, lr=1e-9, batch_size=16)
    assert "does not fall" in caplog.text


def test_vanishing_gradients_are_reported():
    model = zoo.build(**TINY | {"block": "no_residual", "norm": "none", "n_layers": 4})
    assert "Gradients vanish" in zoo.train(model, ARITHMETIC_CORPUS, steps=2).diagnostics[0]


def test_exploding_gradients_and_overfitting_are_reported():
    step_lines = [{"loss": 3 - step / 30, "grad_norm": 1.0} for step in range(60)]
    last_validation = {"val_metric": 2.5, "gradient_norms": {"decoder.0": 1, "decoder.1": 1e5}}
    messages = dict(diagnose_run([{"val_metric": 2.0}, *step_lines, last_validation], clip=1))
    assert "in decoder.1" in messages["exploding"]
    assert "from 2.000 to 2.500" in messages["overfitting"]


def test_step_with_a_zero_gradient_is_not_reported():
    history = [{"loss": 0.0, "grad_norm": 0.0}, {"gradient_norms": {"decoder.0": 0.0, "decoder.1": 0.0}}]
    assert list(diagnose_run(history, clip=1)) == []
