"""A model together with everything that is trained or applied around it."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from zoo.checkpoint.transforms import has_transform
from zoo.config.training_options import TrainingOptions
from zoo.errors import ZooError
from zoo.evaluation.losses import compute_next_token_loss
from zoo.interfaces.training import Batch, Trainer
from zoo.kernels.cuda_target import is_cuda_fast_path_enabled
from zoo.model.addresses import collect_weights
from zoo.model.block_wrapping import LayerDependencies, find_layer_dependencies, wrap_block_forwards
from zoo.pretrained.model import Model
from zoo.quantization.packed import Packed
from zoo.registry.fingerprint import is_third_party
from zoo.training import forward_patches, lora
from zoo.training.address_patterns import match_addresses
from zoo.training.forward_patches import Forward, override_attribute
from zoo.training.parallel import get_world_size
lazy from zoo.training.flex_attention import compute_flex_attention

TRAINER_PREFIX = "trainer."


class TrainingModule(nn.Module):
    """The model, its trainer and its LoRA adapters as one module. Called with a batch, it returns the summed loss.

    Raises:
        ZooError: If `options.freeze` has a pattern that matches nothing, or leaves nothing to train.
    """

    def __init__(self, model: Model, trainer: Trainer, options: TrainingOptions) -> None:
        super().__init__()
        self.model = model
        self.trainer = trainer
        self.options = options

        unfrozen_addresses = _list_unfrozen_addresses(model, options.freeze)
        layers = {
            address: layer
            for address, layer in model.linear_layers().items()
            if f"{address}.weight" in unfrozen_addresses
        }
        adapters = lora.create_adapters(model, layers, options) if options.lora else {}
        self.adapters = nn.ModuleList(adapters.values())
        self.adapted_addresses = list(adapters)
        self.trained_addresses = [] if options.lora else unfrozen_addresses

        self.pruned_masks: dict[str, Tensor] = {}
        """For each trained weight of a sparse model, True at the elements that must stay zero."""
        if has_transform(model, "sparse") and not options.lora:
            self.pruned_masks = {f"{address}.weight": layer.weight == 0 for address, layer in layers.items()}
        if not self.get_trained_parameters():
            raise ZooError(f"freeze: nothing is left to train after freezing {', '.join(options.freeze)}.")

    def forward(self, batch: Batch) -> Tensor:
        with self.use_precision():
            return self.trainer(self.model, batch)

    def compute_validation_sums(self, batch: Batch) -> Tensor:
        """Return the summed next-token loss and the summed validation metric of `batch`, as a tensor of two values.

        The metric is 0 if the trainer defines none.
        """
        with self.use_precision():
            loss = compute_next_token_loss(self.model, batch)
            metric: Tensor | float = 0.0
            if self.validates_on_next_token_loss:
                metric = loss
            elif self.has_validation_metric:
                metric = self.trainer.compute_validation_metric(self.model, batch)
        return torch.stack([loss, torch.as_tensor(metric).to(loss).reshape(())])

    @property
    def has_validation_metric(self) -> bool:
        """Whether the trainer defines a metric by which to select the best checkpoint."""
        return self.trainer.overrides_method("compute_validation_metric")

    @property
    def validates_on_next_token_loss(self) -> bool:
        """Whether the trainer's validation metric is `val_loss` itself."""
        return self.trainer.compute_validation_metric is compute_next_token_loss

    @property
    def uses_cuda_fast_path(self) -> bool:
        """Whether CUDA graphs, a padded vocabulary and FlexAttention may be used."""
        return self.model.device.type == "cuda" and is_cuda_fast_path_enabled()

    @cached_property
    def layer_dependencies(self) -> LayerDependencies:
        """What the model's layers exchange besides the residual stream. The first access runs the model."""
        return find_layer_dependencies(self.model)

    def use_precision(self) -> AbstractContextManager[Any]:
        """Return the context in which operations use `options.precision`."""
        return torch.autocast(self.model.device.type, torch.bfloat16, enabled=self.options.precision == "bfloat16")

    def get_trained_parameters(self) -> dict[str, Any]:
        """Return the parameters that the optimizer updates, by address."""
        model_tensors = self.model.tensors()
        parameters = {address: model_tensors[address] for address in self.trained_addresses}
        parameters |= self.get_adapter_tensors()
        for name, tensor in self.get_trainer_tensors().items():
            if tensor.requires_grad:
                parameters[TRAINER_PREFIX + name] = tensor
        return parameters

    def get_mutable_tensors(self) -> dict[str, Tensor]:
        """Return the trained parameters, and the buffers that a forward pass may change, by address."""
        trainer_tensors = {TRAINER_PREFIX + name: tensor for name, tensor in self.get_trainer_tensors().items()}
        weights = collect_weights(self.model) | trainer_tensors
        buffers = {address: value for address, value in weights.items() if not isinstance(value, nn.Parameter | Packed)}
        return buffers | self.get_trained_parameters()

    def get_trainer_tensors(self) -> dict[str, Tensor]:
        """Return the trainer's parameters and persistent buffers by name, without those of the model."""
        return collect_trainer_tensors(self.trainer, self.model)

    def get_adapters(self) -> dict[str, Any]:
        """Return each LoRA adapter by the address of the weight that it adapts."""
        weight_addresses = [f"{address}.weight" for address in self.adapted_addresses]
        return dict(zip(weight_addresses, self.adapters, strict=True))

    def get_adapter_tensors(self) -> dict[str, Tensor]:
        """Return the parameters of all LoRA adapters by address, such as "decoder.0.attention.0.qkv.weight.up"."""
        return {
            f"{address}.{name}": parameter
            for address, adapter in self.get_adapters().items()
            for name, parameter in adapter.named_parameters()
        }

    def merge_adapters(self) -> None:
        """Make the LoRA adapters part of the model."""
        adapters = {address.removesuffix(".weight"): adapter for address, adapter in self.get_adapters().items()}
        lora.merge_adapters(self.model, adapters, self.options)

    @contextmanager
    def attach_to_model(self) -> Iterator[None]:
        """Configure the model for training, and restore its modes, hooks and `requires_grad` flags on exit."""
        model = self.model
        with ExitStack() as stack:
            stack.callback(model.train, model.training)
            stack.callback(self.zero_grad)
            trained_addresses = set(self.trained_addresses)
            for address, tensor in model.tensors().items():
                if tensor.requires_grad and address not in trained_addresses:
                    tensor.requires_grad_(False)
                    stack.callback(tensor.requires_grad_, True)

            layers = model.linear_layers()
            for address, adapter in self.get_adapters().items():
                stack.enter_context(layers[address.removesuffix(".weight")].register_forward_hook(adapter.add_to))

            self.train()
            if not (self.options.dropout and self.trainer.uses_dropout):
                self._disable_dropout(stack)
            if self.uses_cuda_fast_path:
                self._align_vocabulary(stack)
            if self.options.compile:
                self._compile_modules(stack)
            if self.options.checkpoint_activations:
                self._wrap_blocks(stack, forward_patches.checkpoint_for_training)
            yield

    def _disable_dropout(self, stack: ExitStack) -> None:
        """Parts stay in training mode, because they may compute auxiliary losses only in that mode."""
        for module in self.modules():
            if isinstance(module, nn.Dropout):
                module.training = False
        stack.enter_context(override_attribute(self.model, "attention_dropout_enabled", False))
        for part in self.model.get_parts().values():
            if is_third_party(type(part)):
                _patch_forward(stack, part, forward_patches.disable_functional_dropout(part.forward))

    def _align_vocabulary(self, stack: ExitStack) -> None:
        layer = getattr(self.model.head, "out", None)
        if (
            type(layer) is nn.Linear
            and isinstance(layer.weight, nn.Parameter)
            and layer.out_features % forward_patches.VOCABULARY_ALIGNMENT
        ):
            _patch_forward(stack, layer, forward_patches.pad_output_features(layer))

    def _compile_modules(self, stack: ExitStack) -> None:
        """Compile the model and the loss as one graph, or separately where other code must run between the blocks."""
        if self.uses_cuda_fast_path:
            stack.enter_context(override_attribute(self.model, "attention_backend", compute_flex_attention))
        compiles_loss = self.trainer.supports_graph_capture
        if compiles_loss and get_world_size() == 1 and not self.options.checkpoint_activations:
            _patch_forward(stack, self.trainer, forward_patches.compile_for_training(self.trainer.forward))
            return
        self._wrap_blocks(stack, forward_patches.compile_for_training)
        if compiles_loss:
            compiled_loss = forward_patches.compile_for_training(self.trainer.loss)
            stack.enter_context(override_attribute(self.trainer, "loss", compiled_loss))

    def _wrap_blocks(self, stack: ExitStack, wrap: Callable[[Forward], Forward]) -> None:
        stack.enter_context(wrap_block_forwards(self.model, wrap, self.layer_dependencies))


def collect_trainer_tensors(trainer: Trainer, model: Model) -> dict[str, Tensor]:
    """Return the parameters and persistent buffers of `trainer` by name, each once, without those of `model`."""
    seen_tensors = {*model.parameters(), *model.buffers()}
    tensors = {}
    for name, tensor in trainer.state_dict(keep_vars=True).items():
        if isinstance(tensor, Tensor) and tensor not in seen_tensors:
            seen_tensors.add(tensor)
            tensors[name] = tensor
    return tensors


def _list_unfrozen_addresses(model: Model, freeze_patterns: list[str]) -> list[str]:
    """A quantized weight counts as trainable, because it remains in the model only to receive a LoRA adapter."""
    weights = collect_weights(model)
    addresses = [address for address, weight in weights.items() if isinstance(weight, Packed) or weight.requires_grad]
    frozen = {address for pattern in freeze_patterns for address in match_addresses(pattern, addresses, "freeze")}
    return [address for address in addresses if address not in frozen]


def _patch_forward(stack: ExitStack, module: nn.Module, forward: Forward) -> None:
    stack.enter_context(override_attribute(module, "forward", forward))
