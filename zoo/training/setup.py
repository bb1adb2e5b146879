"""Prepares a model, its datasets and its options for the training loop."""

import copy
import json
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from zoo.checkpoint.reader import MANIFEST
from zoo.checkpoint.transforms import dequantize_model, fingerprint_tensors, has_transform
from zoo.config.training_options import TrainingOptions, parse_training_config
from zoo.data.batches import PackedDataset
from zoo.data.corpus import TOKENS_VERSION, Split, tokenize_dataset
from zoo.data.encoded_rows import EncodedRowDataset, encode_rows
from zoo.data.examples import ExampleEncoder, get_eos_ids
from zoo.data.packing import PackingLimits
from zoo.data.records import PREFERENCE_FORMAT
from zoo.data.sources import Data, DataSource
from zoo.data.summary import DatasetSummary
from zoo.errors import ZooError, format_truncated_list
from zoo.interfaces.training import Trainer
from zoo.pretrained.model import Model
from zoo.pretrained.rebuild import reinitialize_model, replace_in_place
from zoo.quantization.compact_weight import widen_compact_weights
from zoo.training import parallel
from zoo.training.format1_tokens import describe_token_change
from zoo.training.run_record import to_json_types
from zoo.training.sizing import resolve_block_size, resolve_defaults
from zoo.training.trainer_factory import create_trainer
from zoo.training.vocabulary import learn_vocabulary

type Dataset = PackedDataset | EncodedRowDataset

log = logging.getLogger("zoo")
MAX_SKIPPED_FRACTION = 0.1  # of the rows, for being longer than block_size
DEFAULT_CHAT_TEMPLATE = (  # for a model that has none; END is its EOS token, which a message cannot forge
    "{% for message in messages %}<|{{ message.role }}|>\n{{ message.content }}END{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>\n{% endif %}"
)


@dataclass(frozen=True)
class Setup:
    """Everything that the training loop needs to know about the model and the data."""

    model: Model
    options: TrainingOptions
    """With every default resolved."""
    summaries: list[DatasetSummary]
    """The training data, and then any separate validation data."""
    train_dataset: Dataset
    validation_dataset: Dataset
    scratch: bool
    """Whether training starts from random weights."""
    skipped_row_count: int
    """The rows that are longer than `block_size`."""

    @property
    def epoch_count(self) -> float:
        """The number of passes over the training data that the run makes."""
        assert self.options.steps is not None and self.options.batch_size is not None
        return self.options.steps * self.options.batch_size / len(self.train_dataset)

    def build_record(
        self, injected_arguments: Mapping[str, Any], weights_fingerprint: str | None = None
    ) -> dict[str, Any]:
        """Return what identifies the run, in JSON's types.

        Args:
            injected_arguments: The trainer's arguments. The weights of a model among them are part of the record.
            weights_fingerprint: The fingerprint of the initial weights, if the model does not hold them yet.
        """
        variant = {key: value for key, value in self.model.variant.to_table().items() if key != "training"}
        variant["tokenizer"] = {key: value for key, value in variant["tokenizer"].items() if key != "source"}
        fingerprints = [weights_fingerprint or fingerprint_tensors(self.model.tensors().items())]
        for argument in injected_arguments.values():
            if isinstance(argument, Model):
                fingerprints.append(fingerprint_tensors(argument.tensors().items()))
        record = {
            "name": self.model.variant.name,
            "variant": variant,
            "weights": fingerprints,
            "data": [summary.digest for summary in self.summaries],
            "data_from": [str(summary.data) for summary in self.summaries],
            "tokens_version": TOKENS_VERSION,
            "options": vars(self.options),
        }
        return to_json_types(record)

    def describe_format1_mismatch(self) -> str | None:
        """Return why a run recorded without "tokens_version" trained on other tokens, or None if it did not."""
        assert self.options.block_size is not None
        encoder = ExampleEncoder.from_model(self.model, self.options.chat_template)
        reasons = (describe_token_change(summary, encoder, self.options.block_size) for summary in self.summaries)
        return next(filter(None, reasons), None)


def prepare_training(
    model: Model,
    data: DataSource,
    val_data: DataSource | None,
    tables: Sequence[Mapping[str, Any]],
    earlier: Mapping[str, Any] | None = None,
    *,
    run_directory: Path | None = None,
    injected_arguments: Mapping[str, Any] | None = None,
) -> Setup:
    """Validate and tokenize the data, resolve the options, and change `model` in place so that it can be trained.

    Args:
        model: The model. It gets float32 weights, and a vocabulary, chat template and stop tokens if it needs them.
        data: The training data.
        val_data: The validation data. If it is None, a part of `data` is held out.
        tables: Training options, of which a later table overrides an earlier one.
        earlier: The options of the run being resumed, which supply those that `tables` leave unset.
        run_directory: The directory of the run being resumed, whose saved tokenizer replaces an untrained one.
        injected_arguments: What the trainer's constructor may ask for, besides `model` and `steps`.

    Raises:
        ZooError: If an option or a row is invalid, or too little data remains to train or validate on.
    """
    options = _inherit_unset_options(parse_training_config(model.registry, *tables), earlier or {})
    encodes_rows = options.trainer.cls.encode_row is not Trainer.encode_row
    sources = [data] if val_data is None else [data, val_data]
    summaries = [_summarize_data(source, options, encodes_rows) for source in sources]
    validation_fraction = options.val_fraction if val_data is None else 0.0
    from_scratch = _prepare_model(model, options, summaries, validation_fraction, run_directory)
    if has_transform(model, "quantized") and not any("checkpoint_activations" in table for table in tables):
        options = replace(options, checkpoint_activations=True)  # or else activations take most of QLoRA's memory
    trainer = create_trainer(model, options, injected_arguments or {})

    is_plain_text = summaries[0].dataset_format == "text"
    block_size = resolve_block_size(options, model, is_plain_text)
    datasets: Sequence[Dataset]
    if encodes_rows:
        datasets, skipped_count = _encode_datasets(model, options, summaries, validation_fraction, block_size, trainer)
    else:
        datasets, skipped_count = _tokenize_datasets(model, options, summaries, validation_fraction, block_size)
    train_dataset, validation_dataset = datasets
    _check_dataset_sizes(train_dataset, validation_dataset, block_size)

    data_parallel_size = parallel.get_world_size() if options.parallel in ("ddp", "fsdp") else 1
    has_default_steps = not options.steps and not options.epochs
    options = resolve_defaults(
        options,
        model,
        block_size=block_size,
        sequence_count=len(train_dataset),
        example_lengths=train_dataset.example_lengths,
        from_scratch=from_scratch,
        data_parallel_size=data_parallel_size,
    )
    if options.packing and trainer.supports_packing and options.parallel != "pipeline":
        for dataset in datasets:
            _enable_packing(dataset, options, data_parallel_size)
    setup = Setup(model, options, summaries, train_dataset, validation_dataset, from_scratch, skipped_count)
    if has_default_steps and setup.epoch_count < 1:
        log.warning(
            "The default of %d steps covers %.3g%% of the training text. To cover all of it, set --epochs 1.",
            options.steps,
            100 * setup.epoch_count,
        )
    return setup


def _inherit_unset_options(options: TrainingOptions, earlier: Mapping[str, Any]) -> TrainingOptions:
    unset_names = {name for name, value in vars(options).items() if value is None} - {"column", "encoding"}
    if options.epochs:
        unset_names.discard("steps")
    return replace(options, **{name: earlier[name] for name in unset_names & earlier.keys()})


def _summarize_data(source: DataSource, options: TrainingOptions, encodes_rows: bool) -> DatasetSummary:
    summary = DatasetSummary(Data(source, options.column, encoding=options.encoding), accepts_any_columns=encodes_rows)
    if PREFERENCE_FORMAT.name in summary.format_names:
        raise ZooError(
            f'{summary.data} has preference rows, and the trainer "{options.trainer.name}" would ignore "rejected". '
            "Choose a preference trainer with --trainer, or train on one side with --column completion=chosen."
        )
    if summary.unanswered_count:
        log.warning("%s: %d rows have a blank completion, and are skipped.", summary.data, summary.unanswered_count)
    if summary.unused_columns and summary.dataset_format != "text":
        log.warning("%s: these columns are not used: %s.", summary.data, format_truncated_list(summary.unused_columns))
    return summary


def _prepare_model(
    model: Model,
    options: TrainingOptions,
    summaries: Sequence[DatasetSummary],
    validation_fraction: float,
    run_directory: Path | None,
) -> bool:
    """Give `model` trainable weights, a vocabulary and a chat template. Return whether its weights are random."""
    has_random_weights = model.load_report is not None and not model.load_report.loaded
    if options.lora and (has_random_weights or model.tokenizer.is_blank):
        raise ZooError(f"lora adapts trained weights, and {model.variant.name} has none.")
    if options.adapter_only:
        _check_adapter_can_stand_alone(model)
    # An unmerged adapter would fill in the zeros of a sparse weight.
    keeps_quantized_weights = options.lora and not has_transform(model, "sparse")
    if has_transform(model, "quantized") and not keeps_quantized_weights:
        log.warning("%s is quantized. It is trained and saved with float weights.", model.variant.name)
        dequantize_model(model)
    widen_compact_weights(model)

    needs_chat_template = any(summary.needs_chat_template for summary in summaries)
    adds_chat_template = needs_chat_template and options.chat_template and model.encoder is None
    if model.tokenizer.is_blank:
        original_template = model.tokenizer.chat_template
        if run_directory is not None and (run_directory / MANIFEST).is_file():
            tokenizer_directory = run_directory
        else:
            template = original_template or (DEFAULT_CHAT_TEMPLATE if adds_chat_template else None)
            applied_template = template if options.chat_template and model.encoder is None else None
            tokenizer_directory = learn_vocabulary(model, summaries, validation_fraction, applied_template)
        _replace_tokenizer(model, str(tokenizer_directory), options.seed)
        model.tokenizer.chat_template = original_template
        has_random_weights = True
    elif options.from_scratch and not has_random_weights:
        replace_in_place(model, reinitialize_model(model, options.seed))
    model.float()
    if adds_chat_template and model.tokenizer.chat_template is None:
        _add_default_chat_template(model)
    return has_random_weights or options.from_scratch


def _check_adapter_can_stand_alone(model: Model) -> None:
    if has_transform(model, "sparse"):
        raise ZooError("adapter_only: the update of a sparse model is not low-rank, so it cannot be saved alone.")
    report = model.load_report
    if report is None or report.initialized or report.dropped or not model.variant.weights:
        raise ZooError(
            "adapter_only saves only the location of the base weights, so they must be a checkpoint's, unchanged. "
            "Save the model, and train the saved copy."
        )


def _replace_tokenizer(model: Model, source: str, seed: int) -> None:
    vocab_size = model.variant["tokenizer"].create_part({}, source=source).vocab_size
    replace_in_place(model, reinitialize_model(model, seed, vocab_size=vocab_size, tokenizer={"source": source}))


def _add_default_chat_template(model: Model) -> None:
    tokenizer = model.tokenizer
    eos_literal = json.dumps(tokenizer.decode(get_eos_ids(tokenizer)))  # a literal, because Jinja trims bare newlines
    tokenizer.chat_template = DEFAULT_CHAT_TEMPLATE.replace("END", "{{ " + eos_literal + " }}")
    model.variant = replace(model.variant, chat_template=tokenizer.chat_template)


def _tokenize_datasets(
    model: Model,
    options: TrainingOptions,
    summaries: Sequence[DatasetSummary],
    validation_fraction: float,
    block_size: int,
) -> tuple[list[PackedDataset], int]:
    """Return the training and validation datasets, and the number of rows that were skipped."""
    split_pairs = [
        tokenize_dataset(model, summary, validation_fraction, options.clean, use_chat_template=options.chat_template)
        for summary in summaries
    ]
    splits = _select_splits(split_pairs)
    _add_stop_conditions(model, splits[0])
    fitting_splits = [split.remove_long_rows(block_size) for split in splits]
    row_count = sum(split.count_rows() for split in splits)
    skipped_count = row_count - sum(split.count_rows() for split in fitting_splits)
    lengths = [split.examples["input_length"].max(initial=0) for split in splits if split.examples is not None]
    _report_skipped_rows(skipped_count, row_count, max(lengths, default=0), block_size)
    return [PackedDataset(split, block_size) for split in fitting_splits], skipped_count


def _encode_datasets(
    model: Model,
    options: TrainingOptions,
    summaries: Sequence[DatasetSummary],
    validation_fraction: float,
    block_size: int,
    trainer: Trainer,
) -> tuple[list[EncodedRowDataset], int]:
    """As `_tokenize_datasets`, for a trainer that defines `encode_row`."""
    if options.clean:
        raise ZooError(f'clean does not apply to the trainer "{options.trainer.name}", which encodes the rows itself.')
    tokenizer = model.tokenizer
    if not options.chat_template:
        tokenizer = copy.copy(tokenizer)
        tokenizer.chat_template = None

    def encode_row(row: Mapping[str, Any]) -> Any:
        return trainer.encode_row(row, tokenizer)

    encoder = ExampleEncoder.from_model(model, options.chat_template)
    vocab_size = model.variant["vocab_size"]
    splits = _select_splits(
        [encode_rows(summary, validation_fraction, encode_row, encoder, vocab_size) for summary in summaries]
    )
    lengths = [example.length for examples in splits for example in examples]
    skipped_count = sum(length > block_size for length in lengths)
    _report_skipped_rows(skipped_count, len(lengths), max(lengths), block_size)
    fitting_splits = [[example for example in examples if example.length <= block_size] for examples in splits]
    return [EncodedRowDataset(examples, block_size) for examples in fitting_splits], skipped_count


def _select_splits[T](split_pairs: Sequence[tuple[T, T]]) -> list[T]:
    """Return the training and validation splits: the two parts of one dataset, or the whole of each of two."""
    return list(split_pairs[0]) if len(split_pairs) == 1 else [whole for whole, _ in split_pairs]


def _add_stop_conditions(model: Model, split: Split) -> None:
    """Make generation stop where the training answers end, which for a base model may not be at its EOS token."""
    generation = dict(model.variant.generation)
    stop_tokens = list(generation.get("stop_tokens") or ())
    known_ids = {*stop_tokens, *model.tokenizer.end_ids}
    if new_ids := [token_id for token_id in split.end_token_ids if token_id not in known_ids]:
        generation["stop_tokens"] = stop_tokens + new_ids
    stop = generation.get("stop") or ()
    stop_strings = [stop] if isinstance(stop, str) else list(stop)
    if split.end_text and split.end_text not in stop_strings:
        generation["stop"] = [*stop_strings, split.end_text]
    model.variant = replace(model.variant, generation=generation)


def _report_skipped_rows(skipped_count: int, row_count: int, max_length: int, block_size: int) -> None:
    description = (
        f"{skipped_count:,} of {row_count:,} rows are longer than block_size={block_size} "
        f"(the longest has {max_length:,} tokens)"
    )
    if skipped_count > MAX_SKIPPED_FRACTION * row_count:
        raise ZooError(f"{description}. At most a tenth may be skipped: raise block_size, or shorten the rows.")
    if skipped_count:
        log.warning("%s, and are skipped.", description)


def _check_dataset_sizes(train_dataset: Dataset, validation_dataset: Dataset, block_size: int) -> None:
    if not len(train_dataset):
        if isinstance(train_dataset, PackedDataset) and train_dataset.example_lengths is None:
            raise ZooError(
                f"there is too little to train on: {len(train_dataset.split.tokens)} tokens after validation is split "
                f"off, and one block takes {block_size + 1}. Give more data, or a smaller block_size."
            )
        raise ZooError("there is too little to train on: no row is left after validation is split off. Give val_data.")
    if next(validation_dataset.iterate_batches(1, 1), None) is None:
        raise ZooError("there is too little to validate on. Give more data, or val_data.")


def _enable_packing(dataset: Dataset, options: TrainingOptions, data_parallel_size: int) -> None:
    assert options.micro_batch_size is not None
    if isinstance(dataset, PackedDataset) and dataset.example_lengths is not None:
        dataset.packing_limits = PackingLimits(
            max_row_length=dataset.block_size,
            micro_batch_size=options.micro_batch_size,
            max_micro_batch_tokens=options.micro_batch_size * int(dataset.example_lengths.max()),
            row_multiple=data_parallel_size,
        )
