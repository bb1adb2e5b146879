"""Each planted fault in a part outside the model fails exactly one check."""

import pytest
import torch
import torch.nn.functional as F

import zoo
from zoo.testing.training import sums_over_its_loss_terms


class LowercasingTokenizer(zoo.Tokenizer):
    vocab_size = 256

    def encode(self, text):
        return list(text.lower().encode())

    def decode(self, ids, skip_special=False):
        return bytes(ids).decode(errors="replace")


class GlobalGeneratorSampler(zoo.Sampler):
    def __call__(self, logits, generator):
        return torch.multinomial(logits.softmax(-1), 1)[:, 0]


class BatchMeanProcessor(zoo.Processor):
    def __call__(self, logits, token_ids):
        return logits + token_ids.float().mean()


class EagerGuard(zoo.Guard):
    action = "redact"

    def find(self, text):
        start = text.find("SECRET")
        return [] if start < 0 else [(start, start + 6)]

    def settled(self, text):
        return len(text)


class OutOfVocabularyDrafter(zoo.Drafter):
    def propose(self, draft):
        return [10_000]


class MeanLossTrainer(zoo.Trainer):
    def loss(self, model, hidden, batch):
        return F.cross_entropy(model.head(hidden).transpose(1, 2), batch.targets)


class ClassifierThatReadsPadding(zoo.Trainer):
    def encode_row(self, row, tokenizer):
        return {"ids": tokenizer.encode(row["text"]), "label": row["label"]}

    def loss(self, model, hidden, batch):
        return F.cross_entropy(hidden[:, -1], batch.extras["label"], reduction="sum")


class MeanMetricTrainer(zoo.Trainer):
    def loss(self, model, hidden, batch):
        return hidden[batch.scored].square().sum()

    def compute_validation_metric(self, model, batch):
        return self(model, batch) / batch.scored.sum()


class UnknownColumnTrainer(zoo.Trainer):
    def encode_row(self, row, tokenizer):
        return {"ids": tokenizer.encode(row["molecule"])}


class UnguardedImporter(zoo.Importer):
    def read_checkpoint(self, files, registry):
        return files.fetch_file(files.file_name).read_text(encoding="ascii")


class IncompleteOptimizer(zoo.Optimizer):
    def __call__(self, parameters):
        return [torch.optim.SGD(list(parameters.values())[:1])]


class NegativeSchedule(zoo.Schedule):
    def __call__(self, step):
        return -1.0


class GlobalGeneratorInit(zoo.Init):
    def linear(self, weight, address, generator):
        weight.normal_()

    def embedding(self, weight, address, generator):
        weight.normal_()


class ModifyingExporter(zoo.Exporter):
    def write(self, model, path):
        model.embedding.weight.data.zero_()
        path.touch()


@pytest.mark.parametrize(
    ("kind", "part", "expected_message"),
    [
        ("tokenizer", LowercasingTokenizer, "round trips.*lossless = False"),
        ("sampler", GlobalGeneratorSampler, "Draw only from `generator`"),
        ("processor", BatchMeanProcessor, "depends on the other rows"),
        ("guard", EagerGuard, "`settled` releases too much"),
        ("drafter", OutOfVocabularyDrafter, r"It proposed \[10000\]"),
        ("trainer", MeanLossTrainer, "not the sum of its rows"),
        ("trainer", ClassifierThatReadsPadding, "`forward` of a batch is not the sum"),
        ("trainer", MeanMetricTrainer, "`compute_validation_metric` .* not a mean"),
        ("importer", UnguardedImporter, "rejects a damaged file: It accepted"),
        ("optimizer", IncompleteOptimizer, "exactly one optimizer"),
        ("schedule", NegativeSchedule, "It gives -1.0 at step 0"),
        ("init", GlobalGeneratorInit, "two results for one seed"),
        ("exporter", ModifyingExporter, "changed the model's embedding.weight"),
    ],
)
def test_planted_fault_fails_exactly_one_check(kind, part, expected_message):
    with pytest.raises(zoo.testing.ContractError, match=expected_message) as error_info:
        zoo.testing.check_part(kind, part)
    assert len(str(error_info.value).splitlines()) == 1


def test_trainer_without_usable_rows_is_skipped_with_the_remedy():
    registry = zoo.Registry()
    registry.add("trainer", "unknown_column", UnknownColumnTrainer)
    part = zoo.testing.PartUnderTest(registry, "trainer", "unknown_column")
    check = zoo.testing.Check(part.label, "sums", lambda: sums_over_its_loss_terms(part))
    [result] = zoo.testing.run_checks([check])
    assert result.failure is None
    assert "example_rows" in result.skip_reason
