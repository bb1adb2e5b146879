"""Checks of the modules that a model is assembled from. `zoo check` prints each function's name."""

import tempfile
from typing import Any

import torch
from torch import Tensor, nn

from zoo.generation.model_runner import ModelRunner
from zoo.generation.sequence_input import SequenceInput
from zoo.interfaces.modules import (
    Activation,
    Attention,
    Block,
    Embedding,
    FeedForward,
    Head,
    LayerInputs,
    Norm,
    Position,
    Stack,
)
from zoo.pretrained.loading import build, load
from zoo.testing.assertions import assert_close, assert_true
from zoo.testing.model_inputs import SOURCE_IDS, compute_logits, compute_training_loss, sample_token_ids
from zoo.testing.module_state import are_values_equal, collect_attributes, register_forward_hooks, snapshot_attributes
from zoo.testing.part_under_test import PartUnderTest
from zoo.testing.probes import BiasingPosition, RotatingPosition

POSITION_WISE_CLASSES = (Norm, Activation, FeedForward, Head, Embedding)
SHAPE_PRESERVING_CLASSES = (Norm, Activation, Attention, FeedForward, Block, Stack)

# The forward passes of the KV cache check. Each row of a pass is (row index, sequence length, logit count).
CACHED_PASSES = {
    "already in the first 7 tokens": [(0, 7, 7)],
    "when 4 tokens follow 7": [(0, 11, 4)],
    "when 1 token follows 11": [(0, 12, 1)],
    "after a rollback, in a batch with a shorter row": [(0, 10, 2), (1, 3, 3)],
    "in rows of different lengths": [(0, 11, 1), (1, 4, 1)],
}


def keeps_shape_and_dtype(part: PartUnderTest, dtype: torch.dtype = torch.float32) -> None:
    """The part returns one tensor of the expected shape in the model's dtype, and the logits are finite."""

    def validate_output(module: nn.Module, inputs: tuple[Any, ...], output: Any) -> None:
        assert_true(isinstance(output, Tensor), f"It returns a {type(output).__name__}, and must return one tensor.")
        if isinstance(module, SHAPE_PRESERVING_CLASSES):
            shapes = f"{list(inputs[0].shape)} into {list(output.shape)}"
            assert_true(output.shape == inputs[0].shape, f"It turns the shape {shapes}, and must preserve it.")
        assert_true(output.dtype == dtype, f"It returns {output.dtype} in a {dtype} model. End with .to(x.dtype).")

    model = part.build_model().to(dtype)
    for instance in part.find_instances(model).values():
        if not isinstance(instance, LayerInputs):
            instance.register_forward_hook(validate_output)
    for batch_size, length in ((2, 7), (1, 1), (3, 1)):
        logits = compute_logits(model, sample_token_ids(batch_size, length))
        expected_shape = [batch_size, length, model.variant["vocab_size"]]
        assert_true(
            list(logits.shape) == expected_shape,
            f"The logits have the shape {list(logits.shape)}, expected {expected_shape}.",
        )
        assert_true(logits.isfinite().all(), "The logits are not finite. Look for a division by zero or an overflow.")


def keeps_no_state_on_the_module(part: PartUnderTest) -> None:
    """A forward pass and generation leave every attribute of the part unchanged."""
    model = part.build_model()
    before = snapshot_attributes(part.find_instances(model))
    compute_logits(model, sample_token_ids(2, 7))
    model.generate([1, 2, 3], max_new_tokens=2)
    after = snapshot_attributes(part.find_instances(model))
    for name in before | after:
        assert_true(
            name in before and name in after and are_values_equal(before[name], after[name]),
            f"A call changed {name}: it keeps state on the module, which all requests and threads share. "
            "Declare it in new_state and use ctx.state, or compute it in the constructor.",
        )


@torch.no_grad()
def is_deterministic_in_eval_mode(part: PartUnderTest) -> None:
    """Two forward passes give equal logits, even with a high dropout rate."""
    model = part.build_model(drop_rate=0.5)
    token_ids = sample_token_ids(2, 7)
    assert_close(
        compute_logits(model, token_ids),
        compute_logits(model, token_ids),
        "Two equal calls in eval mode differ. Draw random numbers only if self.training, and keep no state.",
    )


@torch.no_grad()
def treats_positions_independently(part: PartUnderTest) -> None:
    """Changing the input at the last position leaves the output at the other positions unchanged."""
    inputs_by_instance: dict[nn.Module, tuple[Any, ...]] = {}

    def record_inputs(module: nn.Module, inputs: tuple[Any, ...], output: Tensor) -> None:
        if isinstance(module, POSITION_WISE_CLASSES):
            inputs_by_instance.setdefault(module, inputs)

    with register_forward_hooks(part.find_instances(part.model).values(), record_inputs):
        compute_logits(part.model, sample_token_ids(2, 7))
    for module, (x, *other_inputs) in inputs_by_instance.items():
        changed_x = torch.cat([x[:, :-1], x[:, :1]], dim=1)
        assert_close(
            module(changed_x, *other_inputs)[:, :-1],
            module(x.clone(), *other_inputs)[:, :-1],
            "One position's output depends on another's input: it works over the time axis. Reduce over dim=-1.",
        )


@torch.no_grad()
def does_not_see_the_future(part: PartUnderTest) -> None:
    """Changing later tokens leaves the logits of earlier ones unchanged."""
    token_ids = sample_token_ids(2, 10)
    logits = compute_logits(part.model, token_ids)
    for index in (9, 5, 1):
        changed_ids = torch.cat([token_ids[:, :index], token_ids[:, index:] + 1], dim=1)
        assert_close(
            compute_logits(part.model, changed_ids)[:, :index],
            logits[:, :index],
            f"Changing token {index} changed the logits before it, so it looks ahead. Use ctx.attend or ctx.mask.",
        )


@torch.no_grad()
def keeps_rows_independent(part: PartUnderTest) -> None:
    """A row has the same logits alone and in a batch."""
    token_ids = sample_token_ids(3, 6)
    assert_close(
        compute_logits(part.model, token_ids)[1:2],
        compute_logits(part.model, token_ids[1:2]),
        "A row's logits depend on the rest of its batch. Look for a reduction or a reshape over the batch axis.",
    )


@torch.no_grad()
def ignores_padding_and_other_documents(part: PartUnderTest) -> None:
    """A sequence has the same logits alone, with padding on either side, and packed after another document."""
    token_ids = sample_token_ids(1, 6)
    other_ids = sample_token_ids(1, 3)
    expected = compute_logits(part.model, token_ids)
    prefixed_ids = torch.cat([other_ids, token_ids], dim=1)
    suffixed_ids = torch.cat([token_ids, other_ids], dim=1)
    mask = torch.tensor([[0, 0, 0, 1, 1, 1, 1, 1, 1]])
    logits_by_case = {
        "Padding on the left": compute_logits(part.model, prefixed_ids, mask)[:, 3:],
        "Padding on the right": compute_logits(part.model, suffixed_ids, mask.flip(1))[:, :6],
        "Another document in the row": compute_logits(part.model, prefixed_ids, documents=mask)[:, 3:],
    }
    for case, logits in logits_by_case.items():
        assert_close(
            logits,
            expected,
            f"{case} changed the logits, so the mask is ignored. "
            "Use ctx.attend or ctx.causal_conv1d, or else ctx.mask and ctx.positions.",
        )


@torch.no_grad()
def applies_the_position_part(part: PartUnderTest) -> None:
    """Attention calls each method of the position part that its `applies` lists, or encodes order by itself."""
    probes = {
        "rotate": (RotatingPosition, "rotary positions"),
        "bias": (BiasingPosition, "score biases such as ALiBi"),
    }
    token_ids = sample_token_ids(2, 7)
    logits_without_position = compute_logits(part.build_model(position=Position), token_ids)
    for method, (position_class, description) in probes.items():
        if method in part.part_class.applies:
            logits = compute_logits(part.build_model(position=position_class), token_ids)
            assert_true(
                not torch.allclose(logits, logits_without_position) or _encodes_token_order(part),
                f"It ignores {description}. Use ctx.attend, or call ctx.position.{method}. "
                f'If it cannot, remove "{method}" from its `applies`.',
            )


@torch.no_grad()
def gives_the_same_from_a_cache(part: PartUnderTest) -> None:
    """Prefill, decoding and rollback with a KV cache give the logits of one forward pass without it."""
    token_ids = sample_token_ids(2, 12)
    expected = compute_logits(part.model, token_ids)
    rows = token_ids.tolist()
    runner = ModelRunner(part.model)
    source_ids = SOURCE_IDS if part.model.encoder else ()
    slots = [runner.slot_manager.allocate_slot(row[:1], source_ids) for row in rows]
    for case, batch in CACHED_PASSES.items():
        inputs = [SequenceInput(slots[row], rows[row][:length], logit_count) for row, length, logit_count in batch]
        for (row, length, logit_count), logits in zip(batch, runner.run(inputs), strict=True):
            assert_close(
                logits,
                expected[row, length - logit_count : length],
                f"Decoding with the KV cache differs from one forward pass, {case}. Look for an index that is off by "
                "one, positions not taken from ctx.positions, or mixing outside ctx in a part with stepwise = True.",
            )


def gives_every_parameter_a_gradient(part: PartUnderTest) -> None:
    """Each trainable parameter gets a finite gradient, nonzero in at least one layer, and so does the embedding."""
    model = part.build_model().train()
    compute_training_loss(model, sample_token_ids(8, 16)).backward()

    gradients_by_name: dict[str, list[Tensor]] = {}
    for instance in part.find_instances(model).values():
        for name, parameter in instance.named_parameters():
            if parameter.requires_grad:
                gradient = torch.zeros(()) if parameter.grad is None else parameter.grad
                gradients_by_name.setdefault(f"{type(instance).__name__}.{name}", []).append(gradient)
    for name, gradients in gradients_by_name.items():
        assert_true(
            any(gradient.any() for gradient in gradients),
            f"{name} gets no gradient. It is unused, or disconnected by detach or .data.",
        )
        assert_true(all(gradient.isfinite().all() for gradient in gradients), f"The gradient of {name} is not finite.")
    embedding = model.tensors().get("embedding.weight")
    if embedding is not None and embedding.requires_grad:
        assert_true(
            embedding.grad is not None and embedding.grad.isfinite().all(),
            "No finite gradient passes through it to the embedding.",
        )


@torch.no_grad()
def saves_and_loads(part: PartUnderTest) -> None:
    """A saved model gives the same logits when it is loaded with another seed."""
    token_ids = sample_token_ids(2, 7)
    with tempfile.TemporaryDirectory() as directory:
        part.model.save(directory)
        loaded_model = load(directory, seed=1, registry=part.registry, **part.overrides)
        assert_close(
            compute_logits(loaded_model, token_ids),
            compute_logits(part.model, token_ids),
            "The logits differ after saving and loading. Keep random or learned values in parameters or buffers.",
        )


@torch.no_grad()
def keeps_constructor_state_under_pretrained_weights(part: PartUnderTest) -> None:
    """When the part is swapped into a checkpoint, its other tensors equal those of a newly built model."""
    with tempfile.TemporaryDirectory() as directory:
        part.build_host_model().save(directory)
        loaded_model = load(directory, registry=part.registry, **part.overrides)
    assert loaded_model.load_report is not None
    tensors = loaded_model.tensors()
    loaded_tensor_ids = {id(tensors[address]) for address in loaded_model.load_report.loaded}
    new_model = build(registry=part.registry, **part.host_variant | part.overrides)
    expected_attributes = collect_attributes(part.find_instances(new_model))
    for name, value in collect_attributes(part.find_instances(loaded_model)).items():
        if isinstance(value, Tensor) and id(value) not in loaded_tensor_ids:
            assert_true(
                are_values_equal(value, expected_attributes.get(name)),
                f"{name} differs from a newly built model's. Don't derive it from weights, which loading replaces.",
            )
    logits = compute_logits(loaded_model, sample_token_ids(2, 7))
    assert_true(logits.isfinite().all(), "The logits are not finite under pretrained weights.")


def runs_in_bfloat16(part: PartUnderTest) -> None:
    """In a bfloat16 model, the part returns bfloat16."""
    keeps_shape_and_dtype(part, torch.bfloat16)


def _encodes_token_order(part: PartUnderTest) -> bool:
    """Return whether one layer with no position part can tell two earlier tokens apart, as a convolution can."""
    model = part.build_model(position=Position, n_layers=1)
    logits = compute_logits(model, torch.tensor([[1, 2, 3], [2, 1, 3]]))[:, -1]
    return not torch.allclose(logits[0], logits[1], atol=1e-3)
