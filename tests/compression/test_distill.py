import pytest
import torch
import torch.nn.functional as F

import zoo
from support import ARITHMETIC_CORPUS, TINY, assert_close, assert_same_weights, build_tiny_model, raises_zoo_error


def compute_reference_loss(student, teacher, batch, temperature=1.0, labels=0.1, reverse=False, top_k=None):
    student_logits = student(batch.ids)[batch.scored]
    teacher_logits = teacher.eval()(batch.ids)[batch.scored].detach()
    p, q = ((logits / temperature).softmax(-1) for logits in (teacher_logits, student_logits))
    if reverse:
        p, q = q, p
    kl = (p * (p / q).log()).sum(-1).mean()
    return (1 - labels) * temperature**2 * kl + labels * F.cross_entropy(student_logits, batch.targets[batch.scored])


@pytest.mark.parametrize("options", [{}, {"temperature": 2.0, "labels": 0.3}, {"reverse": True}, {"top_k": 256}])
def test_loss_and_gradients_match_a_direct_computation(options, monkeypatch):
    monkeypatch.setattr("zoo.model.chunked_loss.LOGITS", 1)  # Forces several chunks.
    student = build_tiny_model()
    teacher = build_tiny_model(seed=1, emb_dim=16, drop_rate=0.5).train()
    token_ids = torch.randint(256, (6, 41))
    is_padding = torch.arange(40) >= torch.randint(20, 40, (6, 1))
    batch = zoo.Batch(token_ids[:, :-1], token_ids[:, 1:].masked_fill(is_padding, -100))
    trainer = student.registry.get_entry("trainer", "distill").import_part()(student, teacher, **options)

    micro_batches = [batch.map_tensors(lambda tensor: tensor[:4]), batch.map_tensors(lambda tensor: tensor[4:])]
    actual = sum(trainer(student, micro_batch) for micro_batch in micro_batches) / batch.scored.sum()
    expected = compute_reference_loss(student, teacher, batch, **options)

    assert_close(actual, expected)
    parameters = list(student.parameters())
    assert_close(torch.autograd.grad(actual, parameters), torch.autograd.grad(expected, parameters))
    assert list(trainer.parameters()) == []


def test_cached_teacher_does_not_run_again_in_later_epochs():
    def count_teacher_rows(epochs):
        teacher = build_tiny_model()
        row_counts = []
        teacher.embedding.register_forward_pre_hook(lambda _, args: row_counts.append(len(args[0])))
        options = {"epochs": epochs, "batch_size": 2, "top_k": 8, "eval_every": 1000}
        zoo.distill(zoo.build(**TINY | {"emb_dim": 16}), teacher, ARITHMETIC_CORPUS[:1000], **options)
        return sum(row_counts)

    assert count_teacher_rows(epochs=3) == count_teacher_rows(epochs=1) > 0


def test_teacher_is_unchanged_by_matching_hidden_states():
    teacher = build_tiny_model()
    zoo.distill(zoo.build(**TINY | {"emb_dim": 16}), teacher, ARITHMETIC_CORPUS, "run", steps=2, hidden=1.0)
    assert_same_weights(teacher, build_tiny_model())


def test_teacher_may_be_quantized():
    teacher = zoo.quantize(build_tiny_model(), data=ARITHMETIC_CORPUS)
    result = zoo.distill(build_tiny_model(emb_dim=16), teacher, ARITHMETIC_CORPUS, steps=10, lr=0.01, labels=0.0)
    losses = [line["loss"] for line in result.history if "loss" in line]
    assert losses[-1] < losses[0]


def test_student_without_weights_starts_from_evenly_spaced_teacher_layers():
    teacher = build_tiny_model(n_layers=5)
    student = zoo.distill(zoo.build(**TINY | {"n_layers": 3}), teacher, ARITHMETIC_CORPUS, steps=1, lr=1e-9).model
    name = "attention.0.qkv.weight"
    assert_close(student.tensors()[f"decoder.1.{name}"], teacher.tensors()[f"decoder.2.{name}"])


def test_teacher_with_another_tokenizer_of_the_same_size_is_rejected():
    with raises_zoo_error("tokenizer"):
        zoo.distill(build_tiny_model(), build_tiny_model(tokenizer="ids"), ARITHMETIC_CORPUS)
