"""Each example stack or trainer learns what it is meant to learn."""

import random

import pytest
import torch

import zoo
from support import ROOT, TINY, assert_close, build_tiny_model, compute_logits, import_example, raises_zoo_error

ALPHABET = "abcdefghijklmnopqrstuvw"
TRAINING_OPTIONS = {"lr": 1e-2, "warmup": 2, "batch_size": 8}


def create_registry(example):
    return zoo.Registry(plugins=[import_example(example)], disable=[f"zoo-{example}"])


def build_model(example, **overrides):
    return zoo.build(registry=create_registry(example), **TINY | overrides)


def test_hyper_connections_start_as_the_sequential_stack():
    build_tiny_model().save("pretrained")
    model = zoo.load("pretrained", registry=create_registry("hyper-connections"), stack="hyper_connections")
    assert_close(compute_logits(model, [1, 2, 3]), compute_logits(zoo.load("pretrained"), [1, 2, 3]))


def test_hyper_connections_learn_the_text_and_use_their_connections():
    model = build_model("hyper-connections", stack="hyper_connections")
    result = zoo.train(model, ALPHABET * 100, steps=30, block_size=16, **TRAINING_OPTIONS)
    assert result.val_loss < 1.0
    trained_logits = compute_logits(model, [97, 98, 99])
    for parameter in model.decoder.stack.parameters():
        parameter.detach().zero_()
    assert (compute_logits(model, [97, 98, 99]) - trained_logits).abs().max() > 0.05


def test_multi_token_heads_predict_the_later_tokens():
    model = build_model("multi-token-prediction")
    trainer = {"type": "multi_token", "extra_tokens": 2, "weight": 2.0}
    result = zoo.train(model, ALPHABET * 100, trainer=trainer, steps=80, block_size=16, **TRAINING_OPTIONS)
    token_ids = torch.tensor(list(ALPHABET[:12].encode()))
    hidden = model.compute_hidden_states(token_ids[None])[0]
    assert model.head(hidden).argmax(-1).tolist() == (token_ids + 1).tolist()
    for offset in (1, 2):
        logits = model.head(result.trainer.project_hidden_states(hidden, offset))
        assert logits.argmax(-1).tolist() == (token_ids + 1 + offset).tolist()


def test_multi_token_loss_stops_at_document_boundaries():
    model = build_tiny_model()
    trainer = import_example("multi-token-prediction", ".part").MultiTokenPrediction(model, extra_tokens=2)
    token_ids, targets = torch.randint(256, (2, 1, 9))
    documents = torch.tensor([[0, 0, 0, 0, 1, 1, 1, 1, 1]])
    first = trainer(model, zoo.Batch(token_ids[:, :4], targets[:, :4]))
    second = trainer(model, zoo.Batch(token_ids[:, 4:], targets[:, 4:]))
    assert_close(trainer(model, zoo.Batch(token_ids, targets, documents)), first + second, atol=1e-3)


def create_labelled_rows(count, seed):
    """Return texts of varied length whose label is whether their first letter is x."""
    rng = random.Random(seed)
    labels = [rng.randrange(2) for _ in range(count)]
    return [
        {"text": "yx"[label] + "".join(rng.choices("abc", k=rng.randint(1, 6))), "label": label} for label in labels
    ]


def test_classifier_labels_unseen_rows_after_saving_and_loading():
    registry = create_registry("sequence-classifier")
    model = zoo.build(registry=registry, **TINY)
    zoo.train(model, create_labelled_rows(200, seed=0), "run", trainer="classifier", steps=60, lr=3e-3, batch_size=16)
    loaded_model = zoo.load("run", registry=registry)
    classifier = zoo.load_trainer("run", loaded_model)
    rows = create_labelled_rows(30, seed=1)
    assert [classifier.predict_label(loaded_model, row["text"]) for row in rows] == [row["label"] for row in rows]


def test_classifier_rejects_a_label_out_of_range():
    rows = [*create_labelled_rows(20, seed=0), {"text": "x", "label": 2}]
    with raises_zoo_error("below n_labels=2, got '2'"):
        zoo.train(build_model("sequence-classifier"), rows, trainer="classifier", steps=1)


def test_grpo_learns_the_rewarded_answer_for_both_prompts():
    model = build_model("grpo", n_layers=1, head={"type": "linear", "bias": True})
    model.head.out.bias.detach()[list(b"wxyz")] = 20.0  # The initial policy samples these four letters.
    rows = [{"prompt": "a", "answer": "x"}, {"prompt": "b", "answer": "y"}]

    def compute_answer_probabilities():
        logits = [compute_logits(model, list(row["prompt"].encode()))[0, -1] for row in rows]
        return [logits[index].softmax(-1)[ord(row["answer"])] for index, row in enumerate(rows)]

    assert max(compute_answer_probabilities()) < 0.35
    trainer = {"type": "grpo", "max_new_tokens": 1}
    options = {"steps": 30, "eval_every": 30, "batch_size": 2, "lr": 1e-2}
    result = zoo.train(model, rows * 10, val_data=rows, trainer=trainer, **options)
    assert result.val_metric == -1.0
    assert min(compute_answer_probabilities()) > 0.8


@pytest.mark.parametrize("path", sorted(ROOT.glob("examples/*/*/*.py")), ids=lambda path: path.parent.name)
def test_example_imports_only_the_public_api(path):
    imports = [line.split()[1] for line in path.read_text().splitlines() if line.startswith(("import ", "from "))]
    assert not [module for module in imports if module.startswith(("zoo.", "zoo_plugins"))]
