"""Every built-in family against transformers, on a tiny random checkpoint with non-default config values."""

import json
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import zoo
from support import assert_close, oracle
from support.families import compute_reference_logits, create_checkpoint, create_family, list_cases
from zoo.plugin_api import ModelRunner, SequenceInput

CASES = list_cases()
GENERATOR = torch.Generator().manual_seed(0)
IDS = torch.randint(3, 64, (2, 14), generator=GENERATOR)
SOURCE = torch.randint(3, 64, (2, 17), generator=GENERATOR)
PROMPT = [5, 9, 17, 5, 9, 17, 5]
NEW_TOKEN_COUNT = 7


@dataclass
class Case:
    model_type: str
    directory: Path
    reference: torch.nn.Module
    model: zoo.Model

    def compute_logits(self, model, ids=IDS, mask=None, source_mask=None):
        encoder_inputs = {"source": SOURCE, "source_mask": source_mask} if model.encoder else {}
        return model(ids, mask, **encoder_inputs)

    def compute_next_logits(self, rows):
        """Return the reference's logits after the prompt and each row of generated ids, with no cache."""
        if self.model.encoder:
            ids = torch.tensor([[self.model.tokenizer.start_id, *row] for row in rows])
            return compute_reference_logits(self.reference, ids, torch.tensor([PROMPT] * len(rows)))[:, -1]
        return compute_reference_logits(self.reference, torch.tensor([PROMPT + row for row in rows]))[:, -1]

    def search_beams(self, beam_count):
        """Return the best sequence of a textbook beam search on the reference."""
        rows, scores = [[]], torch.zeros(1)
        for _ in range(NEW_TOKEN_COUNT):
            totals = scores[:, None] + self.compute_next_logits(rows).log_softmax(-1)
            scores, indices = totals.flatten().topk(beam_count)
            choices = [divmod(index, totals.shape[1]) for index in indices.tolist()]
            rows = [[*rows[row_index], token_id] for row_index, token_id in choices]
        return rows[0]

    def generate_ids(self, **options):
        return self.model.generate(PROMPT, max_new_tokens=NEW_TOKEN_COUNT, ignore_end=True, **options).token_ids


@pytest.fixture(scope="module", params=CASES, ids=[model_type for model_type, _ in CASES])
def case(request, tmp_path_factory):
    model_type, config_values = request.param
    directory = tmp_path_factory.mktemp(model_type)
    torch.manual_seed(0)
    reference = create_checkpoint(model_type, directory, **config_values)
    (directory / "generation_config.json").write_text(
        '{"decoder_start_token_id": 0}' if reference.config.is_encoder_decoder else "{}"
    )
    return Case(model_type, directory, reference, zoo.load(directory))


@torch.no_grad()
def test_logits_match(case):
    assert case.model.load_report.initialized == []
    assert_close(case.compute_logits(case.model), compute_reference_logits(case.reference, IDS, SOURCE))


@torch.no_grad()
def test_cached_logits_match_past_the_window(case):
    runner = ModelRunner(case.model)
    row = IDS[0].tolist()
    slot = runner.slot_manager.allocate_slot(row, SOURCE[0].tolist() if case.model.encoder else ())
    for length, logit_count in ((6, 6), (7, 1), (10, 3), (13, 3), (14, 1)):
        logits = runner.run([SequenceInput(slot, row[:length], logit_count)])[0]
        expected = compute_reference_logits(case.reference, IDS[:1, :length], SOURCE[:1])
        assert_close(logits, expected[0, -logit_count:])


@torch.no_grad()
def test_padded_row_matches_the_row_alone(case):
    mask = torch.ones_like(IDS)
    mask[1, :5] = 0
    source_mask = torch.ones_like(SOURCE)
    source_mask[1, -6:] = 0
    logits = case.compute_logits(case.model, IDS, mask, source_mask)
    assert_close(logits[1:, 5:], compute_reference_logits(case.reference, IDS[1:, 5:], SOURCE[1:, :-6]))


def test_speculative_decoding_gives_the_greedy_tokens(case):
    assert case.generate_ids(draft="ngram") == case.search_beams(1)


def test_beam_search_gives_the_best_sequence(case):
    assert case.generate_ids(beams=3) == case.search_beams(3)


def test_export_opens_in_transformers_with_the_same_tensors(case, tmp_path):
    exported = zoo.export(case.model, tmp_path / "exported", "hf")
    reference = oracle.open_model(exported, attn_implementation="eager")
    assert_close(*(compute_reference_logits(model, IDS, SOURCE) for model in (reference, case.reference)))

    family = create_family(case.model_type)
    assert json.loads((exported / "config.json").read_text())["model_type"] in (
        family.export_types or [case.model_type]
    )
    expected = load_file(case.directory / "model.safetensors")
    expected = {family.rename_tensor(name): expected[name] for name in expected.keys() - case.model.load_report.skipped}
    torch.testing.assert_close(load_file(exported / "model.safetensors"), expected, atol=0, rtol=0)


def test_training_step_lowers_the_loss(case):
    model = zoo.rebuild(case.model)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)

    def compute_loss():
        logits = case.compute_logits(model)
        return torch.nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1), IDS[:, 1:].flatten())

    loss = compute_loss()
    loss.backward()
    optimizer.step()
    assert compute_loss() < loss
    untrained = [address for address, tensor in model.tensors().items() if tensor.requires_grad and tensor.grad is None]
    assert [address for address in untrained if ".expert." not in address] == []


@torch.no_grad()
def test_int8_weights_keep_the_logits(case):
    texts = [" ".join(map(str, row)) for row in torch.randint(3, 64, (20, 12)).tolist()]
    rows = [{"source": text, "target": text} if case.model.encoder else {"text": text} for text in texts]
    quantized = zoo.quantize(zoo.rebuild(case.model), "int8", data=rows)
    expected = case.compute_logits(case.model)
    assert all(
        isinstance(layer.weight, zoo.Packed)
        for address, layer in quantized.linear_layers().items()
        if address.endswith((".out", ".down"))
    )
    assert (case.compute_logits(quantized) - expected).abs().median() < 0.1 * expected.std()


@torch.no_grad()
def test_swapped_norm_keeps_the_weights_and_changes_the_logits(case):
    norm = "rmsnorm" if case.model.variant["norm"].name.startswith("layernorm") else "layernorm"
    swapped = zoo.load(case.directory, norm=norm)
    assert all("norm" in address for address in swapped.load_report.initialized)
    difference = case.compute_logits(swapped) - case.compute_logits(case.model)
    assert difference.isfinite().all()
    assert difference.abs().max() > 1e-3
