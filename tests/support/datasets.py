"""Writes small datasets, and shows the tokens that training makes of them."""

import json
from pathlib import Path

import zoo
from zoo.data.corpus import tokenize_dataset
from zoo.data.examples import LOSS_MASKED, TOKEN_ID_MASK
from zoo.data.summary import DatasetSummary
from zoo.training.setup import prepare_training

CHATML_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def write_json_lines(name, rows):
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return name


def tokenize_splits(model, data, validation_fraction=0.0, clean=False, column=None):
    """Return the token ids of the training split and of the validation split."""
    splits = tokenize_dataset(model, DatasetSummary(zoo.Data(data, column)), validation_fraction, clean)
    return [(split.tokens & TOKEN_ID_MASK).tolist() for split in splits]


def prepare_run(model, data, val_data=None, **options):
    return prepare_training(model, data, val_data, [options])


def list_training_examples(model, data, **options):
    """Return each example as its token ids and its loss mask, with nothing held out."""
    dataset = prepare_run(model, data, data, **options).train_dataset
    sequences = map(dataset.get_sequence, range(len(dataset)))
    return [((tokens & TOKEN_ID_MASK).tolist(), (tokens & LOSS_MASKED == 0).tolist()) for tokens in sequences]


def mark_trained_text(tokenizer, example):
    """Return an example as text, with each trained span in braces."""
    spans = []
    for token_id, is_trained in zip(*example, strict=True):
        if not spans or spans[-1][0] != is_trained:
            spans.append((is_trained, []))
        spans[-1][1].append(token_id)
    return "".join(("{%s}" if is_trained else "%s") % tokenizer.decode(token_ids) for is_trained, token_ids in spans)
