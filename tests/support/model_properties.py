"""Properties that every model must have, whatever its parts."""

from functools import partial

import torch
from torch.utils.checkpoint import checkpoint

import zoo
from support import assert_close, build_tiny_model, compute_logits, cross_layer_parts
from zoo.generation.cache_view import BatchCacheView
from zoo.generation.slot_manager import SlotManager
from zoo.model.block_wrapping import find_layer_dependencies, wrap_block_forwards


def build_custom_model(**overrides):
    """Return a tiny model whose registry has the parts of `cross_layer_parts`."""
    return build_tiny_model(plugins=[cross_layer_parts], **overrides)


def draw_token_ids(count, seed=0):
    return torch.randint(256, (count,), generator=torch.Generator().manual_seed(seed)).tolist()


def assert_logits_close(actual, expected):
    assert_close(actual, expected, atol=1e-4 * max(1, expected.abs().max().item()))


@torch.no_grad()
def run_cached_pass(model, manager, sequences, *, static=False, spare_capacity=0):
    """Bring each slot of `sequences` to its token ids in one pass, and return the logits of the computed tokens."""
    for slot_index, token_ids in sequences.items():
        manager.truncate_cache(slot_index, token_ids[:-1], len(token_ids))
    cached_lengths = [len(manager.slots[slot_index].token_ids) for slot_index in sequences]
    new_ids = [token_ids[length:] for token_ids, length in zip(sequences.values(), cached_lengths, strict=True)]
    counts = [len(row) for row in new_ids]
    ids = torch.tensor([row + [0] * (max(counts) - len(row)) for row in new_ids])
    real = torch.arange(max(counts)) < torch.tensor(counts)[:, None]
    positions = (torch.tensor(cached_lengths)[:, None] + torch.arange(max(counts))) * real

    manager.cache.reserve_capacity(len(manager.slots), max(cached_lengths) + max(counts) + spare_capacity)
    view = BatchCacheView(manager.cache, list(sequences), cached_lengths, counts)
    if static:
        view = BatchCacheView.from_slot_mapping(manager.cache, view.slot_mapping, manager.cache.capacity)
    ctx = zoo.Context(positions, real=None if real.all() else real, cache=view, input_ids=ids)
    logits = model.head(model.run_decoder(ctx))
    for slot_index, row in zip(sequences, new_ids, strict=True):
        manager.slots[slot_index].token_ids += row
    return [row[:count] for row, count in zip(logits, counts, strict=True)]


def assert_causal(model):
    ids = draw_token_ids(12)
    assert_logits_close(compute_logits(model, [*ids[:7], 0, 0])[0, :7], compute_logits(model, ids)[0, :7])


def assert_cached_matches_uncached(model):
    """Prefill two slots separately, then decode them together, in the opposite order and with static shapes."""
    rows = [draw_token_ids(14), draw_token_ids(11, seed=1)]
    manager = SlotManager(model)
    slots = [manager.allocate_slot(row) for row in rows]
    logits = [run_cached_pass(model, manager, {slots[index]: rows[index][:-7]}) for index in (0, 1)]
    for remaining, static in ((4, False), (3, False), (1, True), (0, True)):
        sequences = {slots[index]: rows[index][: len(rows[index]) - remaining] for index in (1, 0)}
        second, first = run_cached_pass(model, manager, sequences, static=static, spare_capacity=3)
        logits[0].append(first)
        logits[1].append(second)
    for row, chunks in zip(rows, logits, strict=True):
        assert_logits_close(torch.cat(chunks), compute_logits(model, row)[0])


@torch.no_grad()
def assert_padded_batch_matches_single_rows(model):
    rows = [draw_token_ids(9), draw_token_ids(5, seed=1), draw_token_ids(6, seed=2)]
    ids = torch.tensor([rows[0], [7] * 4 + rows[1], rows[2] + [7] * 3])
    mask = torch.tensor([[1] * 9, [0] * 4 + [1] * 5, [1] * 6 + [0] * 3], dtype=torch.bool)
    for row, logits, row_mask in zip(rows, model(ids, mask), mask, strict=True):
        assert_logits_close(logits[row_mask], compute_logits(model, row)[0])


def assert_packed_matches_separate_documents(model):
    documents = [draw_token_ids(length, seed=length) for length in (5, 1, 7)]
    ids = [token_id for document in documents for token_id in document]
    document_ids = torch.tensor([[index for index, document in enumerate(documents) for _ in document]])
    expected = torch.cat([compute_logits(model, document)[0] for document in documents])
    assert_logits_close(compute_logits(model, ids, documents=document_ids)[0], expected)


def compute_gradients(model):
    """Return the gradients of a training pass with seeded dropout, by parameter name."""
    model.train().zero_grad()
    torch.manual_seed(0)
    auxiliary_losses = []
    logits = model(torch.tensor([draw_token_ids(10)]), losses=auxiliary_losses)
    (logits.square().mean() + sum(auxiliary_losses)).backward()
    model.eval()
    return {name: parameter.grad for name, parameter in model.named_parameters() if parameter.grad is not None}


def assert_checkpointed_gradients_match(model):
    expected = compute_gradients(model)
    assert expected["embedding.weight"].isfinite().all() and expected["embedding.weight"].any()
    dependencies = find_layer_dependencies(model)
    with wrap_block_forwards(model, lambda forward: partial(checkpoint, forward, use_reentrant=False), dependencies):
        torch.testing.assert_close(compute_gradients(model), expected)


def assert_saved_model_matches(model):
    model.save("saved")
    loaded = zoo.load("saved", registry=model.registry)
    ids = draw_token_ids(12)
    assert torch.equal(compute_logits(loaded, ids), compute_logits(model, ids))
    assert loaded.variant.to_table() == model.variant.to_table()


def assert_all_properties(model):
    assert_causal(model)
    assert_cached_matches_uncached(model)
    assert_padded_batch_matches_single_rows(model)
    assert_packed_matches_separate_documents(model)
    assert_checkpointed_gradients_match(model)
    assert_saved_model_matches(model)
