"""The training loop."""

import logging
import math
import signal
import sys
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import torch
from tqdm import tqdm

from zoo.evaluation.losses import generate_sample_text
from zoo.interfaces.training import Batch, Logger
from zoo.model.addresses import derive_seed
from zoo.model.transformer import use_evaluation_mode
from zoo.training import diagnostics
from zoo.training.checkpointer import Checkpointer
from zoo.training.diagnostics import DivergenceError, Metrics
from zoo.training.padding import pad_to_bucket
from zoo.training.parallel import all_reduce_sum, get_rank
from zoo.training.run_directory import RunDirectory
from zoo.training.setup import Dataset
from zoo.training.state import BestWeights, TrainerState
from zoo.training.step import StepResult, TrainingStep

__all__ = ["DivergenceError", "TrainingLoop"]

TERMINAL_REFRESH_SECONDS = 0.2
LOG_FILE_REFRESH_SECONDS = 15


class TrainingLoop:
    """Alternates steps, validations and checkpoints until the run is finished.

    To keep a run's files, set `checkpointer` before calling `run`. To resume, also set `state` and `history`.
    """

    def __init__(self, step: TrainingStep, train_dataset: Dataset, validation_dataset: Dataset) -> None:
        self.step = step
        self.strategy = step.strategy
        self.module = step.strategy.module
        self.options: Any = self.module.options  # Every option is resolved, so none is None by default any more.
        self.train_dataset = train_dataset
        self.validation_dataset = validation_dataset
        self.schedule = self.options.schedule.create_part(vars(self.options))
        self.best_weights = BestWeights(self.strategy.select_local_tensors(self.module.get_mutable_tensors()))
        self.state = TrainerState()
        self.history: list[Metrics] = []
        self.loggers: list[Logger | RunDirectory] = []
        self.checkpointer: Checkpointer | None = None

    def run(self) -> None:
        """Train to the end, and leave the best weights in the module.

        Raises:
            KeyboardInterrupt: On SIGINT or SIGTERM, once the current step is finished and saved.
            DivergenceError: If the loss or a gradient is not finite.
        """
        state = self.state
        with self._create_progress_bar() as bar, _defer_signals() as signals, ThreadPoolExecutor(1) as prefetcher:
            next_batch = prefetcher.submit(self._load_batch, state.step)
            while not self._is_finished():
                batch = next_batch.result()
                next_batch = prefetcher.submit(self._load_batch, state.step + 1)
                result = self._train_on_batch(batch)
                metrics = self.history[-1]
                bar.set_postfix_str(f"loss {result.loss:.3f}, {metrics['tokens_per_second']:,.0f} tokens/s", False)
                bar.update()
                if state.step % self.options.eval_every == 0 or state.step == self.options.steps:
                    self._run_validation(result)

                is_save_due = self.checkpointer is not None and self.checkpointer.is_save_due(state.step)
                # All processes must make the same decision.
                signal_count, save_request_count = all_reduce_sum([len(signals), is_save_due])
                if signal_count or save_request_count:
                    self._save_run()
                if signal_count and not self._is_finished():
                    raise KeyboardInterrupt
            self._save_run()
        self.best_weights.restore_best()

    def _is_finished(self) -> bool:
        stops_early = self.options.patience is not None and self.state.since_best >= self.options.patience
        return stops_early or self.state.step >= self.options.steps

    def _create_progress_bar(self) -> tqdm[Any]:
        arguments: dict[str, Any] = {"disable": True} if get_rank() else {}  # False would override TQDM_DISABLE.
        refresh_seconds = TERMINAL_REFRESH_SECONDS if sys.stderr.isatty() else LOG_FILE_REFRESH_SECONDS
        return tqdm(
            total=self.options.steps, initial=self.state.step, unit="step", mininterval=refresh_seconds, **arguments
        )

    def _load_batch(self, step: int) -> Batch:
        options = self.options
        same_blocks = self.module.trainer.same_blocks
        batch = self.train_dataset.get_training_batch(step, options.batch_size, options.seed, same_blocks)
        if options.compile or self.step.prefers_static_shapes:
            batch = pad_to_bucket(batch, options.block_size)
        if self.module.uses_cuda_fast_path:
            return batch.map_tensors(lambda tensor: tensor.contiguous().pin_memory())
        return batch

    def _train_on_batch(self, batch: Batch) -> StepResult:
        """Run one step, and log its metrics."""
        state = self.state
        if state.best_step == state.step > 0 and self.module.has_validation_metric:
            self.best_weights.copy_current()

        start_time = time.perf_counter()
        lr_multiplier = self.schedule(state.step)
        term_count = float(self.module.trainer.count_loss_terms(batch))
        self._seed_generators(state.step, get_rank() if self.strategy.divides_batch else 0)
        result = self.step.run(batch, term_count or 1.0, lr_multiplier)
        if not result.is_finite:
            raise self._create_divergence_error(result)

        token_count = _count_tokens(batch)
        seconds = time.perf_counter() - start_time
        state.step += 1
        state.tokens += token_count
        state.seconds += seconds
        self._log_metrics(
            loss=result.loss,
            lr=self.options.lr * lr_multiplier,
            grad_norm=result.gradient_norm,
            tokens_per_second=token_count / seconds,
        )
        return result

    def _seed_generators(self, *key: object) -> None:
        """Make random numbers depend only on the run's seed and `key`, so that a resumed run draws the same ones."""
        seed = derive_seed(self.options.seed, *key)
        device = self.strategy.device
        torch.default_generator.manual_seed(seed)
        if device.type == "cuda":
            torch.cuda.default_generators[device.index].manual_seed(seed)
        elif device.type != "cpu":
            torch.get_device_module(device).manual_seed(seed)

    def _create_divergence_error(self, result: StepResult) -> DivergenceError:
        if math.isfinite(result.loss):
            subject = f"gradients in {diagnostics.find_non_finite_layer(result.gradient_norms)} are"
        else:
            subject = "the loss is"
        message = diagnostics.describe_divergence(self.state.step + 1, subject)
        if self.checkpointer is not None:
            message += " The last checkpoint, if there is one, is unchanged."
        return DivergenceError(message)

    def _run_validation(self, last_result: StepResult) -> None:
        """Compute and log the validation metrics, update the best step, and warn about new problems."""
        state = self.state
        batches = list(self.validation_dataset.iterate_batches(self.options.eval_tokens, self.options.micro_batch_size))
        metrics: Metrics = self._compute_validation_metrics(batches)

        metric = metrics.get("val_metric")
        if metric is None or state.best_metric is None or metric < state.best_metric:
            state.best_step = state.step
            state.best_loss = metrics.get("val_loss")
            state.best_metric = metric
            state.since_best = 0
            self.best_weights.discard_copy()
        else:
            state.since_best += 1

        metrics["gradient_norms"] = diagnostics.compute_layer_norms(last_result.gradient_norms)
        if get_rank() == 0 and not self.strategy.shards_model and batches[0].scored[0].any():
            metrics["sample"] = generate_sample_text(self.module.model, batches[0], self.options.seed)
        self._log_metrics(**metrics)

        for key, message in diagnostics.diagnose_run(self.history, self.options.clip):
            if key not in state.diagnostics:
                state.diagnostics[key] = message
                if get_rank() == 0:
                    logging.getLogger("zoo").warning(message)

    def _compute_validation_metrics(self, batches: list[Batch]) -> dict[str, float]:
        """Return "val_loss" if any token is scored, and "val_metric" if the trainer defines one."""
        self._seed_generators("validation")  # A metric that samples sees the same random numbers each time.
        with use_evaluation_mode(self.module):
            loss_sum, metric_sum = self.strategy.compute_validation_sums(batches).tolist()
        metrics = {}
        if scored_count := sum(int(batch.scored.sum()) for batch in batches):
            metrics["val_loss"] = loss_sum / scored_count
        if self.module.has_validation_metric:
            term_count = sum(float(self.module.trainer.count_loss_terms(batch)) for batch in batches)
            metrics["val_metric"] = metric_sum / (term_count or 1.0)
        for name, value in metrics.items():
            if not math.isfinite(value):
                raise DivergenceError(diagnostics.describe_divergence(self.state.step, f"{name} is"))
        return metrics

    def _log_metrics(self, **metrics: Any) -> None:
        line = {"step": self.state.step, "tokens": self.state.tokens, "seconds": self.state.seconds} | metrics
        self.history.append(line)
        for logger in self.loggers:
            logger.log(line)

    def _save_run(self) -> None:
        if self.checkpointer is not None:
            self.checkpointer.save_run(self.state)


def _count_tokens(batch: Batch) -> int:
    """Return the number of scored tokens or, if there are none, of the sequence elements in `batch.extras`."""
    sequence_masks = [tensor for name, tensor in batch.extras.items() if name.endswith("_mask") and tensor.ndim == 2]
    return int(batch.scored.sum()) or sum(int(mask.sum()) for mask in sequence_masks)


@contextmanager
def _defer_signals() -> Iterator[list[int]]:
    """Yield a list that collects SIGINT and SIGTERM instead of their usual handlers. Only the main thread can."""
    received_signals: list[int] = []
    previous_handlers = {}
    if threading.current_thread() is threading.main_thread():
        for number in (signal.SIGINT, signal.SIGTERM):
            previous_handlers[number] = signal.signal(number, lambda received, _: received_signals.append(received))
    try:
        yield received_signals
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)
