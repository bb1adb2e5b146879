"""The options of a training run: one dataclass gives their validation, their CLI flags and their help texts."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal, TypedDict

from pydantic import Field

from zoo.config.options import check_option_names, get_dataclass_options
from zoo.errors import ZooError, add_error_context
from zoo.registry.part_config import PartConfig, parse_part_config
from zoo.registry.registry import Registry
from zoo.registry.signature import define_option

Count = Annotated[int, Field(ge=1, le=10**9)]
NonNegativeInt = Annotated[int, Field(ge=0)]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
NonNegative = Annotated[float, Field(ge=0)]
Probability = Annotated[float, Field(ge=0, lt=1)]
Precision = Literal["float32", "bfloat16", "fastest"]
ParallelMode = Literal["ddp", "fsdp", "tensor", "pipeline"]
type PartSelection = str | type | Mapping[str, Any]  # a name, a class, or a table with "type" and options

PART_OPTIONS = ("trainer", "optimizer", "schedule")

# The names that transformers, TRL and PEFT use for these options.
FOREIGN_OPTION_NAMES = {
    "learning_rate": "lr",
    "max_steps": "steps",
    "num_train_epochs": "epochs",
    "max_grad_norm": "clip",
    "warmup_steps": "warmup",
    "warmup_ratio": "warmup",
    "per_device_train_batch_size": "micro_batch_size",
    "gradient_accumulation_steps": "micro_batch_size",
    "max_length": "block_size",
    "max_seq_length": "block_size",
    "adam_beta1": "betas",
    "adam_beta2": "betas",
    "optim": "optimizer",
    "lr_scheduler_type": "schedule",
    "bf16": "precision",
    "gradient_checkpointing": "checkpoint_activations",
    "torch_compile": "compile",
    "fsdp": "parallel",
    "eval_steps": "eval_every",
    "save_steps": "save_every",
    "early_stopping_patience": "patience",
    "report_to": "loggers",
    "dataset_text_field": "column",
    "lora_r": "lora_rank",
    "target_modules": "lora_targets",
    "output_dir": "out",
    "eval_dataset": "val_data",
    "resume_from_checkpoint": "resume",
}


@dataclass(frozen=True)
class TrainingOptions:
    """The options of `zoo.train`. One that is None is resolved from the model, the data and the hardware.

    `run.json` records the resolved values.
    """

    steps: Count | None = define_option(
        None,
        "Optimizer steps. Default: 1,000 from scratch, else 3 epochs within 20 to 200 steps, "
        "and at least one epoch of examples.",
    )
    epochs: Positive | None = define_option(None, "Number of passes over the data, instead of steps.")
    batch_size: Count | None = define_option(None, "Sequences per step, over all processes.")
    batch_tokens: Count | None = define_option(
        None, "Approximate tokens per step, instead of batch_size. Default: 4,096 from scratch, else 1,024."
    )
    micro_batch_size: Count | None = define_option(
        None, "Sequences per forward pass; gradients accumulate. Default: as many as fit in memory."
    )
    block_size: Count | None = define_option(
        None, "Maximum sequence length. Default: 256 for text, 2,048 for examples, at most the context length."
    )
    lr: Positive | None = define_option(None, "Peak learning rate. Default: 6e-4 from scratch or for LoRA, else 5e-5.")
    lr_multipliers: dict[str, Positive] | None = define_option(
        None, "Learning-rate multipliers by address pattern, such as 'embedding=10'. The last match applies."
    )
    warmup: NonNegativeInt | None = define_option(None, "Learning-rate warmup steps. Default: 5% of the steps.")
    betas: tuple[Probability, Probability] = define_option((0.9, 0.95), "Adam's decay rates.")
    weight_decay: NonNegative = define_option(0.01, "Decoupled weight decay, applied to matrices only.")
    clip: NonNegative = define_option(1.0, "Maximum gradient norm; 0 disables clipping.")
    trainer: Any = define_option(None, "The training objective, as a name or a table. Default: lm.")
    optimizer: Any = define_option(None, "adamw, muon, or a table with options.")
    schedule: Any = define_option(None, "cosine, wsd, constant, or a table with options.")
    dropout: bool = define_option(True, "Apply the model's dropout.")
    from_scratch: bool = define_option(False, "Start from randomly initialized weights.")
    lora: bool = define_option(False, "Train LoRA adapters on the blocks' linear layers.")
    lora_rank: Count = define_option(16, "Rank of the LoRA adapters.")
    lora_alpha: Positive | None = define_option(
        None, "LoRA scales its update by lora_alpha / lora_rank. Default: the rank."
    )
    lora_dropout: Probability = define_option(0.0, "Dropout probability on the input of each adapter.")
    lora_targets: list[str] = define_option(
        (), "Patterns of the linear layers to adapt, such as qkv or 'decoder.1?.*'. Default: all in the blocks."
    )
    adapter_only: bool = define_option(False, "Save only the adapters and the location of the base model.")
    freeze: list[str] = define_option((), "Address patterns of parameters not to train, such as 'embedding.*'.")
    precision: Precision | None = define_option(
        None, "float32, bfloat16 (mixed precision) or fastest. Default: float32 on a CPU, else fastest."
    )
    checkpoint_activations: bool = define_option(False, "Recompute activations in the backward pass, to save memory.")
    compile: bool = define_option(False, "Compile the model and the loss with torch.compile.")
    parallel: ParallelMode = define_option("ddp", "Parallelism under torchrun: ddp, fsdp, tensor or pipeline.")
    val_fraction: Annotated[float, Field(gt=0, le=0.5)] = define_option(0.1, "Fraction of the data for validation.")
    eval_every: Count | None = define_option(None, "Steps between validations. Default: 20% of the steps.")
    eval_tokens: Count | None = define_option(None, "Approximate maximum number of tokens per validation.")
    patience: Count | None = define_option(None, "Stop early after this many validations without improvement.")
    save_every: Count | None = define_option(
        None, "Steps between checkpoints. Default: as often as takes 5% of the time."
    )
    column: str | list[str] | dict[str, str] | None = define_option(
        None, "The text column, or NAME=COLUMN to map a column to a standard name, such as prompt=Ticket."
    )
    encoding: str | None = define_option(None, "The encoding of the data files, as Python names it. Default: UTF-8.")
    chat_template: bool = define_option(True, "Apply the model's chat template to prompt/completion rows.")
    packing: bool = define_option(True, "Pack the examples of a step into shared rows instead of padding each one.")
    clean: bool = define_option(False, "Normalize the text, and remove control characters and duplicates.")
    loggers: list[Any] = define_option((), "Additional destinations for metrics, such as tensorboard.")
    seed: NonNegativeInt = define_option(0, "Seed of the initial weights, the data order and dropout.")


class TrainingKeywords(TypedDict, total=False):
    """The fields of `TrainingOptions` as keyword arguments, for editors and type checkers."""

    steps: int | None
    epochs: float | None
    batch_size: int | None
    batch_tokens: int | None
    micro_batch_size: int | None
    block_size: int | None
    lr: float | None
    lr_multipliers: dict[str, float] | None
    warmup: int | None
    betas: tuple[float, float]
    weight_decay: float
    clip: float
    trainer: PartSelection
    optimizer: PartSelection
    schedule: PartSelection
    dropout: bool
    from_scratch: bool
    lora: bool
    lora_rank: int
    lora_alpha: float | None
    lora_dropout: float
    lora_targets: Sequence[str]
    adapter_only: bool
    freeze: Sequence[str]
    precision: Precision | None
    checkpoint_activations: bool
    compile: bool
    parallel: ParallelMode
    val_fraction: float
    eval_every: int | None
    eval_tokens: int | None
    patience: int | None
    save_every: int | None
    column: str | Sequence[str] | dict[str, str] | None
    encoding: str | None
    chat_template: bool
    packing: bool
    clean: bool
    loggers: Sequence[object]
    seed: int


def parse_training_config(registry: Registry, *tables: Mapping[str, Any]) -> TrainingOptions:
    """Merge and validate `tables` of options. A later table overrides an earlier one, and its `epochs` their `steps`.

    In the result, `trainer`, `optimizer` and `schedule` are `PartConfig`s.

    Raises:
        ZooError: If an option is unknown or invalid, or if two options conflict.
    """
    values: dict[str, Any] = {}
    for table in tables:
        if table.get("epochs"):
            if table.get("steps"):
                raise ZooError(f"give steps or epochs, not both: got steps={table['steps']}, epochs={table['epochs']}.")
            values["steps"] = None
        values |= _validate_table(table)

    for kind in PART_OPTIONS:
        with add_error_context(kind):
            values[kind] = parse_part_config(registry, kind, values.get(kind) or registry.catalog.defaults[kind])
    with add_error_context("loggers"):
        values["loggers"] = _parse_loggers(registry, values.get("loggers", []))

    options = TrainingOptions(**values)
    _check_option_conflicts(options)
    return options


def _validate_table(table: Mapping[str, Any]) -> dict[str, Any]:
    """Return the validated values of `table`. Options that select parts are validated after merging."""
    known_options = get_dataclass_options(TrainingOptions)
    check_option_names(table, known_options, FOREIGN_OPTION_NAMES)
    values = dict(table)
    for name, value in table.items():
        if name not in (*PART_OPTIONS, "loggers"):
            with add_error_context(name):
                values[name] = known_options[name].validate_value(value)
    return values


def _parse_loggers(registry: Registry, loggers: Any) -> list[PartConfig | object]:
    """Return a `PartConfig` for each logger, except for objects that already have a `log` method."""
    parsed_loggers = []
    for logger in loggers if isinstance(loggers, list | tuple) else [loggers]:
        is_instance = hasattr(logger, "log") and not isinstance(logger, type)
        parsed_loggers.append(logger if is_instance else parse_part_config(registry, "logger", logger))
    return parsed_loggers


def _check_option_conflicts(options: TrainingOptions) -> None:
    for name in ("adapter_only", "lora_alpha", "lora_dropout", "lora_targets"):
        if getattr(options, name) and not options.lora:
            raise ZooError(f"{name}={getattr(options, name)} requires lora=True.")
    if options.lora and options.from_scratch:
        raise ZooError("lora=True adapts trained weights, so it cannot be combined with from_scratch=True.")
