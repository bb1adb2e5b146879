"""The arithmetic of a training step."""

import math

import pytest
import torch
from torch.overrides import TorchFunctionMode

import zoo
from support import ARITHMETIC_CORPUS, SEQ2SEQ, TINY, build_tiny_model, get_losses, get_shared_path, oracle
from support.training import PAIRS, StepCallback
from zoo.acceleration.model_snapshot import ModelSnapshot
from zoo.interfaces.training import IGNORE_INDEX
from zoo.training.padding import pad_to_bucket
from zoo.training.step import DeviceSideStep, TrainingStep
from zoo_plugins.training.language_modeling import LanguageModeling


def test_ten_steps_on_gpt2_match_transformers(gpt2):
    batches = []

    class RecordingTrainer(LanguageModeling):
        def loss(self, model, hidden, batch):
            batches.append(batch)
            return super().loss(model, hidden, batch)

    options = {"steps": 10, "batch_size": 2, "block_size": 32, "lr": 1e-4, "warmup": 2, "eval_every": 10}
    data = get_shared_path("tinyshakespeare.txt")
    result = zoo.train(zoo.load("gpt2", drop_rate=0.0), data, trainer=RecordingTrainer, eval_tokens=32, **options)

    reference = oracle.open_model("openai-community/gpt2")
    matrices = [parameter for parameter in reference.parameters() if parameter.ndim == 2]
    vectors = [parameter for parameter in reference.parameters() if parameter.ndim == 1]
    groups = [{"params": matrices, "weight_decay": 0.01}, {"params": vectors, "weight_decay": 0}]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.95), fused=True)
    expected_losses = []
    for step, batch in enumerate(batches):
        ids = torch.cat([batch.ids, batch.targets[:, -1:]], 1)
        loss = reference(ids, labels=ids).loss
        expected_losses.append(loss.item())
        loss.backward()
        torch.nn.utils.clip_grad_norm_(reference.parameters(), 1.0)
        multiplier = (step + 1) / 3 if step < 2 else 0.1 + 0.45 * (1 + math.cos(math.pi * (step - 2) / 8))
        for group in optimizer.param_groups:
            group["lr"] = 1e-4 * multiplier
        optimizer.step()
        optimizer.zero_grad()
    assert get_losses(result) == pytest.approx(expected_losses, abs=1e-3)


def test_initial_loss_is_the_log_of_the_vocabulary_size_and_falls():
    result = zoo.train(zoo.build(**TINY), ARITHMETIC_CORPUS, steps=60, batch_size=8, lr=0.01)
    assert get_losses(result)[0] == pytest.approx(math.log(256), abs=0.1)
    assert result.val_loss < 1.6
    assert result.diagnostics == []


@pytest.mark.parametrize("micro_batch_size", [1, 4])
def test_gradient_accumulation_matches_one_pass_although_rows_differ_in_length(micro_batch_size):
    options = {"steps": 4, "batch_size": 6, "packing": False}
    expected = zoo.train(build_tiny_model(), PAIRS, **options)
    actual = zoo.train(build_tiny_model(), PAIRS, micro_batch_size=micro_batch_size, **options)
    assert get_losses(actual) == pytest.approx(get_losses(expected), abs=1e-5)
    assert actual.history[-2]["grad_norm"] == pytest.approx(expected.history[-2]["grad_norm"], rel=1e-4)


def test_bfloat16_precision_keeps_float32_weights():
    expected = zoo.train(build_tiny_model(), ARITHMETIC_CORPUS, steps=4, batch_size=4, precision="float32")
    actual = zoo.train(build_tiny_model(), ARITHMETIC_CORPUS, steps=4, batch_size=4, precision="bfloat16")
    assert get_losses(actual) != get_losses(expected)
    assert get_losses(actual) == pytest.approx(get_losses(expected), abs=0.03)
    assert actual.model.dtype == torch.float32


def test_auxiliary_losses_are_added_to_the_loss():
    def compute_first_loss(balance):
        model = build_tiny_model(feedforward={"type": "experts", "balance": balance})
        return get_losses(zoo.train(model, ARITHMETIC_CORPUS, steps=1, batch_size=8))[0]

    assert compute_first_loss(0.1) - compute_first_loss(0.0) == pytest.approx(0.45, abs=0.1)


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_lr_multipliers_scale_the_update_of_matching_parameters(optimizer):
    def compute_updates(**options):
        model = build_tiny_model()
        zoo.train(model, ARITHMETIC_CORPUS, steps=1, batch_size=2, lr=0.01, optimizer=optimizer, **options)
        return {address: model.tensors()[address] - start for address, start in build_tiny_model().tensors().items()}

    unscaled_updates = compute_updates()
    updates = compute_updates(lr_multipliers={"decoder.1": 3.0, "embedding": 0.5, "decoder.1.norm.*": 2.0})
    prefixes = {"decoder.1.norm": 2.0, "decoder.1": 3.0, "embedding": 0.5, "": 1.0}
    for address, update in updates.items():
        multiplier = next(value for prefix, value in prefixes.items() if address.startswith(prefix))
        torch.testing.assert_close(update, multiplier * unscaled_updates[address], atol=1e-6, rtol=1e-4)


def test_lr_multiplier_may_match_only_frozen_weights():
    options = {"steps": 1, "batch_size": 2, "freeze": ["embedding"]}
    actual = zoo.train(build_tiny_model(), PAIRS, lr_multipliers={"embedding": 10.0}, **options)
    assert actual.val_loss == zoo.train(build_tiny_model(), PAIRS, **options).val_loss


class HostReadCounter(TorchFunctionMode):
    """Records the calls that would make the host wait for an accelerator, on tensors that would be on it."""

    READS = frozenset({"item", "tolist", "numpy", "nonzero", "masked_select", "__bool__", "__int__", "__float__"})

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        indices = args[1] if func.__name__ == "__getitem__" else ()
        indices = indices if isinstance(indices, tuple) else (indices,)
        has_mask_index = any(isinstance(index, torch.Tensor) and index.dtype is torch.bool for index in indices)
        if func.__name__ in self.READS or has_mask_index:
            self.calls.append(func.__name__)
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
@pytest.mark.parametrize("function_name", ["train", "distill"])
def test_step_reads_the_device_once(function_name, optimizer, monkeypatch):
    counter = HostReadCounter()
    run_step = TrainingStep.run

    def run_counted_step(*args):
        with counter:
            return run_step(*args)

    monkeypatch.setattr("zoo.training.step.TrainingStep.run", run_counted_step)
    monkeypatch.setattr("zoo.evaluation.losses.requires_static_shapes", lambda tensor: True)  # as on an accelerator
    teachers = [build_tiny_model(seed=1)] if function_name == "distill" else []
    options = {"steps": 3, "batch_size": 6, "micro_batch_size": 1, "clip": 0.01, "optimizer": optimizer}
    getattr(zoo, function_name)(build_tiny_model(), *teachers, PAIRS, **options)
    assert counter.calls == ["tolist"] * 3


@pytest.mark.parametrize("overrides", [{}, SEQ2SEQ])
def test_padding_to_a_bucket_does_not_change_the_loss(overrides):
    model = build_tiny_model(**overrides)
    ids = torch.randint(256, (2, 11))
    targets = ids.roll(-1, 1).masked_fill(ids % 3 == 0, IGNORE_INDEX)
    if overrides:
        batch = zoo.Batch(ids, targets, source=ids[:, :7], source_mask=torch.arange(7) < torch.tensor([[7], [4]]))
    else:
        batch = zoo.Batch(ids, targets, documents=(torch.arange(11) >= torch.tensor([[4], [9]])).long())
    padded_batch = pad_to_bucket(batch, block_size=48)
    assert padded_batch.ids.shape == (2, 48)
    torch.testing.assert_close(LanguageModeling()(model, padded_batch), LanguageModeling()(model, batch))


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_device_side_step_matches_the_plain_step(optimizer, monkeypatch):
    options = {"steps": 4, "batch_size": 4, "eval_every": 4, "lr": 0.01, "clip": 0.5, "optimizer": optimizer}
    options["lr_multipliers"] = {"decoder.1": 2.0}
    expected = zoo.train(build_tiny_model(), PAIRS, **options)
    monkeypatch.setattr("zoo.training.train.TrainingStep", DeviceSideStep)
    actual = zoo.train(build_tiny_model(), PAIRS, **options)
    assert get_losses(actual) == pytest.approx(get_losses(expected), abs=1e-4)
    assert actual.val_loss == pytest.approx(expected.val_loss, abs=1e-4)


def test_validation_does_not_invalidate_a_captured_step():
    model = build_tiny_model(position="rotary")
    snapshots = []
    matches = []
    loggers = [
        StepCallback(1, lambda: snapshots.append(ModelSnapshot(model))),
        StepCallback(3, lambda: matches.append(snapshots[0].matches_model(model))),
    ]
    zoo.train(model, ARITHMETIC_CORPUS, steps=3, batch_size=2, eval_every=2, loggers=loggers)
    assert matches == [True]


@pytest.mark.parametrize("step_class", [TrainingStep, DeviceSideStep])
@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_non_finite_step_leaves_the_other_weights_finite(optimizer, step_class, monkeypatch):
    monkeypatch.setattr("zoo.training.train.TrainingStep", step_class)
    model = build_tiny_model()
    corrupt_weight = StepCallback(2, lambda: model.decoder.final_norm.weight.data.fill_(torch.nan))
    with pytest.raises(zoo.DivergenceError, match="at step 3 the loss is not finite"):
        zoo.train(
            model, ARITHMETIC_CORPUS, steps=9, batch_size=2, eval_every=9, optimizer=optimizer, loggers=[corrupt_weight]
        )
    non_finite = [address for address, tensor in model.tensors().items() if not tensor.isfinite().all()]
    assert non_finite == ["decoder.final_norm.weight"]
