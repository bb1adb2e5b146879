"""gpt-zoo and each peer behind the same methods, which return (token count, seconds)."""

import ctypes
import time

import ctranslate2
import llama_cpp
import numpy as np
import torch
import transformers
from harness import time_job

import zoo

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()
THREAD_COUNT = torch.get_num_threads()


class Zoo:
    def __init__(self, model, **options):
        self.model = model
        self.options = {"ignore_end": True} | options

    def time_decoding(self, prompt, token_count):
        """Time from the first token to the last, which leaves out the prefill."""
        engine = zoo.Engine(self.model, frozen_model=True)
        request = engine.submit(prompt, max_new_tokens=token_count + 1, **self.options)
        while not request.outputs[0].token_ids:
            engine.step()
        remaining_count = token_count + 1 - len(request.outputs[0].token_ids)
        result = time_job(remaining_count, lambda: engine.finish(request))
        self.token_ids = request.outputs[0].token_ids
        return result

    def time_batch(self, prompts, token_count, beams=1):
        options = self.options | {"max_new_tokens": token_count, "beams": beams, "batch_size": max(len(prompts), beams)}
        return time_job(len(prompts) * token_count, lambda: self.model.generate_batch(prompts, **options))


class Transformers(transformers.generation.BaseStreamer):
    def __init__(self, hub_id):
        self.model = transformers.AutoModelForCausalLM.from_pretrained(hub_id, dtype=torch.float32)
        self.model.generation_config.eos_token_id = None

    def time_decoding(self, prompt, token_count):
        self.token_times = []
        output = self.model.generate(torch.tensor([prompt]), max_new_tokens=token_count + 1, streamer=self)
        self.token_ids = output[0, len(prompt) :].tolist()
        return token_count, self.token_times[-1] - self.token_times[1]  # The first entry is the prompt's.

    def put(self, _):
        self.token_times.append(time.perf_counter())

    def end(self):
        pass


class CTranslate2:
    def __init__(self, hub_id, directory, compute_type):
        if not directory.exists():
            ctranslate2.converters.TransformersConverter(hub_id).convert(str(directory))
        self.is_translator = transformers.AutoConfig.from_pretrained(hub_id).is_encoder_decoder
        model_class = ctranslate2.Translator if self.is_translator else ctranslate2.Generator
        self.model = model_class(str(directory), compute_type=compute_type, intra_threads=THREAD_COUNT)
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(hub_id)

    def time_batch(self, prompts, token_count, beams=1):
        tokens = [self.tokenizer.convert_ids_to_tokens(prompt) for prompt in prompts]
        if self.is_translator:
            generate = self.model.translate_batch
            options = {"min_decoding_length": token_count, "max_decoding_length": token_count}
        else:
            generate = self.model.generate_batch
            options = {"min_length": token_count, "max_length": token_count, "include_prompt_in_result": False}
        return time_job(len(prompts) * token_count, lambda: generate(tokens, beam_size=beams, **options))


class LlamaCpp:
    """llama.cpp through its C interface. It always decodes greedily, with NumPy, so sampling costs it nothing."""

    def __init__(self, path, flash_attention, context_length=2048, sequence_count=1):
        self.llama = llama_cpp.Llama(str(path), n_ctx=32, verbose=False)
        parameters = llama_cpp.llama_context_default_params()
        parameters.n_ctx = parameters.n_batch = context_length
        parameters.n_seq_max = sequence_count
        parameters.kv_unified = True
        parameters.flash_attn_type = int(flash_attention)
        parameters.n_threads = parameters.n_threads_batch = THREAD_COUNT
        self.context = llama_cpp.llama_init_from_model(self.llama.model, parameters)
        self.batch = llama_cpp.llama_batch_init(context_length, 0, 1)

    def __del__(self):
        llama_cpp.llama_free(self.context)

    def compute_logits(self, rows, start, all_positions=False):
        """Append a row of tokens at position `start` of each sequence, and return the logits at its end."""
        if start == 0:
            llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(self.context), False)
        batch = self.batch
        batch.n_tokens = 0
        for sequence, row in enumerate(rows):
            for offset, token_id in enumerate(row):
                index = batch.n_tokens
                batch.token[index] = token_id
                batch.pos[index] = start + offset
                batch.n_seq_id[index] = 1
                batch.seq_id[index][0] = sequence
                batch.logits[index] = all_positions or offset == len(row) - 1
                batch.n_tokens += 1
        assert llama_cpp.llama_decode(self.context, batch) == 0
        shape = (batch.n_tokens if all_positions else len(rows), self.llama.n_vocab())
        return np.ctypeslib.as_array(llama_cpp.llama_get_logits(self.context), shape)

    def time_decoding(self, prompt, token_count):
        first_tokens = self.compute_logits([prompt], 0).argmax(-1)[:, None].tolist()
        return time_job(token_count, lambda: self.generate_greedily(first_tokens, len(prompt), token_count))

    def time_batch(self, prompts, token_count):
        return time_job(len(prompts) * token_count, lambda: self.generate_greedily(prompts, 0, token_count))

    def generate_greedily(self, rows, start, token_count):
        for _ in range(token_count):
            next_start = start + len(rows[0])
            rows = self.compute_logits(rows, start).argmax(-1)[:, None].tolist()
            start = next_start


def create_gguf_file(model, directory, file_type):
    """Return the model's GGUF file of this type. llama.cpp itself converts it from the float32 export."""
    float32_path = directory / "F32.gguf"
    path = directory / f"{file_type}.gguf"
    if not path.exists() and not float32_path.exists():
        zoo.export(model, float32_path, "gguf")
    if not path.exists():
        parameters = llama_cpp.llama_model_quantize_default_params()
        parameters.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{file_type}")
        assert llama_cpp.llama_model_quantize(bytes(float32_path), bytes(path), ctypes.byref(parameters)) == 0
    return path
