"""`zoo.train`: resolves the options and the data, distributes the model, and runs the training loop."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Unpack

import torch

from zoo.checkpoint.transforms import fingerprint_tensors
from zoo.checkpoint.writer import check_unedited
from zoo.config.training_options import TrainingKeywords, parse_training_config
from zoo.data.sources import DataSource
from zoo.errors import ZooError, format_truncated_list
from zoo.hardware import retain_freed_memory
from zoo.interfaces.training import Trainer
from zoo.pretrained.loading import load
from zoo.pretrained.model import Model
from zoo.pretrained.resolver import RegistrySource, resolve_registry
from zoo.registry.part_config import PartConfig
from zoo.registry.registry import PluginSource
from zoo.training import parallel
from zoo.training.captured_step import CapturedTrainingStep, supports_captured_steps
from zoo.training.checkpointer import Checkpointer
from zoo.training.loop import TrainingLoop
from zoo.training.lora import list_saved_transforms
from zoo.training.model_source import ModelSource, open_model_source
from zoo.training.plot import plot_losses
from zoo.training.result import TrainingResult
from zoo.training.run_directory import RunDirectory
from zoo.training.run_record import RunRecord, fingerprint_plugin_sources, list_record_differences
from zoo.training.setup import Setup, prepare_training
from zoo.training.step import TrainingStep, create_optimizers, supports_device_side_update
from zoo.training.strategies import DataParallelStrategy, Strategy
from zoo.training.trainer_factory import create_trainer, load_trainer
from zoo.training.training_module import TrainingModule
lazy from zoo.training.pipeline import PipelineStrategy
lazy from zoo.training.sharding import FSDPStrategy, TensorParallelStrategy

__all__ = ["TrainingJob", "TrainingResult", "train"]


def train(
    model: Model | str | Path,
    data: DataSource,
    out: str | Path | None = None,
    *,
    val_data: DataSource | None = None,
    resume: bool = False,
    device: str | torch.device | None = None,
    registry: RegistrySource = None,
    plugins: Iterable[PluginSource] = (),
    **options: Unpack[TrainingKeywords],
) -> TrainingResult:
    """Train a model from scratch, or fine-tune it. A `Model` is changed in place.

    Args:
        model: A model, or the name of a variant, a hub id or a directory.
        data: The training data: paths, texts or rows.
        out: The output directory, which receives the best model, the metrics and a checkpoint.
        val_data: The validation data. By default, the fraction `val_fraction` of `data` is held out.
        resume: Whether to continue the run in `out`, if there is one.
        device: Where to load a named model. By default, the CPU.
        registry: The registry in which to look up a named model, as for `zoo.load`.
        plugins: Additional plugins for a named model, as for `zoo.load`.
        **options: The fields of `TrainingOptions`. They override the variant's `training` table.

    Raises:
        ZooError: If an option or the data is invalid, or if `out` holds something else. Nothing has been written.
        DivergenceError: If the loss or a gradient becomes non-finite.
    """
    plugins = list(plugins)
    if isinstance(model, Model):
        check_no_loading_arguments(model, device=device, registry=registry, plugins=plugins)
        source = ModelSource(model)
    else:
        resolved_registry = resolve_registry(registry, plugins)
        parse_training_config(resolved_registry, options)  # An invalid option fails before the model is loaded.
        local_device = parallel.select_local_device(str(device or "cpu"))
        source = open_model_source(model, resolved_registry, options, has_output=out is not None, device=local_device)
    return TrainingJob(source, data, out, val_data, resume, [source.model.variant.training, options]).run()


def check_no_loading_arguments(model: Model, **arguments: object) -> None:
    """Raise `ZooError` if one of `arguments`, which say how to load a model by name, is given with a loaded `model`."""
    for name, value in arguments.items():
        if value and value is not model.registry:
            raise ZooError(f"{name}: it applies only to a model given by name. Pass it to zoo.load or zoo.build.")


@dataclass(frozen=True)
class TrainingJob:
    """The arguments of one run, as `zoo.train` documents them."""

    source: ModelSource
    data: DataSource
    out: str | Path | None
    val_data: DataSource | None
    resume: bool

    option_tables: Sequence[Mapping[str, Any]]
    """Tables of options, of which a later one overrides an earlier one."""

    injected_arguments: Mapping[str, Any] = field(default_factory=dict)
    """What the trainer's constructor may ask for, besides `model` and `steps`."""

    def run(self) -> TrainingResult:
        """Train the model, and return the result."""
        model = self.source.model
        directory, stored_record = self._open_directory()
        with ExitStack() as stack:
            stack.enter_context(parallel.join_process_group(model.device))
            stack.enter_context(torch.random.fork_rng(devices=[model.device] if model.device.type == "cuda" else []))

            setup = self._prepare_setup(directory, stored_record)
            module = TrainingModule(model, create_trainer(model, setup.options, self.injected_arguments), setup.options)
            _check_early_stopping(module)
            transforms = list_saved_transforms(model, setup.options)
            if self.source.layer_dependencies is not None:
                module.layer_dependencies = self.source.layer_dependencies

            may_capture = supports_captured_steps(module)
            strategy = _create_strategy(module, self.source)
            stack.enter_context(strategy.prepare_module())
            if not strategy.shards_model:
                stack.enter_context(retain_freed_memory())
            loop = TrainingLoop(_create_step(strategy, may_capture), setup.train_dataset, setup.validation_dataset)
            if directory:
                record = self._build_record(setup, strategy)
                if stored_record:
                    _check_same_run(directory, stored_record, record, setup)
                loop.checkpointer = Checkpointer(directory, loop.step, loop.best_weights, transforms)
                _enter_directory(stack, loop, loop.checkpointer, stored_record, record)
            _open_loggers(stack, loop, directory)

            loop.run()
            if directory and parallel.get_rank() == 0:
                plot_losses(loop.history, directory.path / "loss.svg")
            is_sharded_in_place = strategy.shards_model and self.source.is_disposable
            if not is_sharded_in_place:
                strategy.copy_weights_to_original()
            parallel.wait_for_processes()  # The saved model is complete when any process returns.

        if directory and is_sharded_in_place:
            return _build_result(loop, _create_module_loader(directory, module, self.injected_arguments))
        module.merge_adapters()
        model.variant = replace(model.variant, weights=None)
        model.load_report = None
        trainer = module.trainer.eval()
        return _build_result(loop, lambda: (model, trainer))

    def _open_directory(self) -> tuple[RunDirectory | None, RunRecord | None]:
        """Check that the run can be written to `out`. Return its directory, and the record of the run to resume."""
        if self.out is None:
            if self.resume:
                raise ZooError("resume=True requires `out`, the directory of the run.")
            return None, None
        directory = RunDirectory(self.out)
        stored_record = directory.read_record(self.resume)
        directory.check_resumable()
        check_unedited(self.source.model)
        return directory, stored_record

    def _prepare_setup(self, directory: RunDirectory | None, stored_record: RunRecord | None) -> Setup:
        return prepare_training(
            self.source.model,
            self.data,
            self.val_data,
            self.option_tables,
            stored_record["options"] if stored_record else None,
            run_directory=directory.path if directory and stored_record else None,
            injected_arguments=self.injected_arguments,
        )

    def _build_record(self, setup: Setup, strategy: Strategy) -> RunRecord:
        """Return the run's record. It needs the active `strategy`, before which the blocks may have no weights."""
        tensors = strategy.module.model.tensors()
        stream = strategy.gather_tensors(tensors)
        weights_fingerprint = fingerprint_tensors((address, stream.read(address)) for address in tensors)
        record = setup.build_record(self.injected_arguments, weights_fingerprint)
        return record | {"plugin_sources": fingerprint_plugin_sources(setup.model, setup.options)}


def _check_early_stopping(module: TrainingModule) -> None:
    options = module.options
    if options.patience is not None and not module.has_validation_metric:
        raise ZooError(
            f'patience={options.patience} requires a validation metric, but the trainer "{options.trainer.name}" '
            "does not define compute_validation_metric."
        )


def _check_same_run(directory: RunDirectory, stored_record: RunRecord, record: RunRecord, setup: Setup) -> None:
    if "tokens_version" not in stored_record and (reason := setup.describe_format1_mismatch()):
        raise ZooError(
            f"{directory.path} cannot be resumed, because it would now train on other tokens: {reason.rstrip('.')}. "
            + directory.describe_how_to_continue()
        )
    differences = list_record_differences(stored_record, record, setup.model, setup.options)
    if differences:
        raise ZooError(
            f"{directory.path} holds another run, which differs in: {format_truncated_list(differences, 8)}. "
            f"See its run.json. {directory.describe_how_to_continue()}"
        )


def _create_strategy(module: TrainingModule, source: ModelSource) -> Strategy:
    if parallel.get_world_size() == 1:
        return Strategy(module)
    match module.options.parallel:
        case "ddp":
            return DataParallelStrategy(module)
        case "fsdp":
            return FSDPStrategy(module, source)
        case "tensor":
            return TensorParallelStrategy(module, source)
        case "pipeline":
            return PipelineStrategy(module, source)


def _create_step(strategy: Strategy, may_capture: bool) -> TrainingStep:
    optimizers = create_optimizers(strategy)
    if may_capture and all(map(supports_device_side_update, optimizers)):
        return CapturedTrainingStep(strategy, optimizers)
    return TrainingStep(strategy, optimizers)


def _enter_directory(
    stack: ExitStack, loop: TrainingLoop, checkpointer: Checkpointer, stored_record: RunRecord | None, record: RunRecord
) -> None:
    """Lock the run directory, and restore the run that it holds."""
    directory = checkpointer.directory
    parallel.wait_for_processes()  # Every process has read the directory before the first one writes to it.
    if parallel.get_rank() == 0:
        stack.enter_context(directory.acquire_lock(stored_record, record))
    parallel.wait_for_processes()
    loop.state = checkpointer.restore_run()
    loop.history = [line for line in directory.read_metrics() if line["step"] <= loop.state.step]
    if parallel.get_rank() == 0:
        directory.replace_metrics(loop.history)
        loop.loggers.append(directory)


def _open_loggers(stack: ExitStack, loop: TrainingLoop, directory: RunDirectory | None) -> None:
    """Create the loggers that are named. The caller closes those that it passed as objects."""
    if parallel.get_rank() != 0:
        return
    for logger in loop.options.loggers:
        if isinstance(logger, PartConfig):
            logger = logger.create_part({"folder": directory.path} if directory else {})
            stack.callback(logger.close)
        loop.loggers.append(logger)


def _create_module_loader(
    directory: RunDirectory, module: TrainingModule, injected_arguments: Mapping[str, Any]
) -> Callable[[], tuple[Model, Trainer]]:
    """Return a function that loads the saved model and trainer. It does not keep `module` alive."""
    path = directory.path.absolute()
    registry = module.model.registry
    device = module.model.device
    trainer_class = module.options.trainer.cls

    def load_modules() -> tuple[Model, Trainer]:
        model = load(path, device=device, registry=registry)
        return model, load_trainer(path, model, trainer_class=trainer_class, **injected_arguments)

    return load_modules


def _build_result(loop: TrainingLoop, load_modules: Callable[[], tuple[Model, Trainer]]) -> TrainingResult:
    state = loop.state
    samples = {line["step"]: line["sample"] for line in loop.history if "sample" in line}
    return TrainingResult(
        val_loss=state.best_loss,
        val_metric=state.best_metric,
        best_step=state.best_step,
        steps=state.step,
        tokens_per_second=state.tokens / state.seconds,
        diagnostics=list(state.diagnostics.values()),
        sample=samples.get(state.best_step, ""),
        history=loop.history,
        _load_modules=load_modules,
    )
