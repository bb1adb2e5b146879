"""Models from transformers, which are the reference for ours."""

import functools

import torch
import transformers

from support import require_hub

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()


def get_auto_class(config):
    if "text_config" in config.sub_configs:
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else transformers.AutoModelForCausalLM


def open_model(location, **options):
    config = transformers.AutoConfig.from_pretrained(location)
    return get_auto_class(config).from_pretrained(location, dtype=torch.float32, **options)


@functools.lru_cache(maxsize=1)
def open_pretrained(hub_id):
    """Return a hub model and its tokenizer."""
    require_hub()
    return open_model(hub_id), transformers.AutoTokenizer.from_pretrained(hub_id)


def create_random_model(model_type, output_directory, **config_values):
    """Return a model whose norms and biases are random too, and save it in `output_directory`."""
    config = transformers.AutoConfig.for_model(model_type, **config_values)
    model = get_auto_class(config).from_config(config, attn_implementation="eager").eval()
    for name, tensor in model.state_dict().items():
        is_sinusoid_table = model_type == "marian" and "embed_positions" in name
        if tensor.is_floating_point() and not is_sinusoid_table:
            is_scale = tensor.ndim == 1 and name.endswith(("weight", "scalar", "scale"))
            tensor.normal_(1.0 if is_scale else 0.0, 0.15)
    model.save_pretrained(output_directory)
    return model


def generate_ids(model, ids, **options):
    """Return the new ids of each returned sequence, without the padding after its end."""
    rows = model.generate(torch.tensor([ids]), attention_mask=torch.ones(1, len(ids)), **options).tolist()
    rows = [row[1 if model.config.is_encoder_decoder else len(ids) :] for row in rows]
    end_id = options.get("eos_token_id", model.generation_config.eos_token_id)
    return [row[: row.index(end_id) + 1] if end_id in row else row for row in rows]
