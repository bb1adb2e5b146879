"""The model type `zoo` for lm-evaluation-harness. Importing this module registers it; `zoo-lm-eval` is its command."""

from collections.abc import Mapping, Sequence
from itertools import count
from typing import Any

import torch

from zoo.errors import ZooError, import_optional
from zoo.evaluation.likelihood import TokenPair, likelihoods
from zoo.generation.chat_template import render_chat
from zoo.generation.engine import Engine
from zoo.model.addresses import derive_seed
from zoo.pretrained.loading import load
from zoo.pretrained.model import Model

import_optional("lm_eval.models", "harness")  # it registers its own model types only into an empty registry
TemplateLM: Any = import_optional("lm_eval.api.model", "harness").TemplateLM
register_model = import_optional("lm_eval.api.registry", "harness").register_model
normalize_gen_kwargs = import_optional("lm_eval.models.utils", "harness").normalize_gen_kwargs
lm_eval_utils = import_optional("lm_eval.utils", "harness")

# Tasks name their generation settings as transformers does. Other names are the same as ours.
RENAMED_OPTIONS = {
    "num_beams": "beams",
    "no_repeat_ngram_size": "no_repeat_ngram",
    "max_length": "max_total_tokens",
    "eos_token_id": "stop_tokens",
}
SAMPLING_OPTIONS = ("temperature", "top_k", "top_p", "min_p", "typical_p")
STRUCTURAL_DEFAULTS = frozenset({"stop_tokens", "first_token"})  # the variant's other generation defaults are cleared


@register_model("zoo")
class ZooLM(TemplateLM):
    """Takes `--model_args pretrained=MODEL`. Further arguments are those of `zoo.load`, such as `activation=relu`.

    The harness's batch sizes are ignored, because the engine chooses its own. So is `trust_remote_code`: loading a
    model never runs its code.
    """

    def __init__(
        self,
        pretrained: str | Model,
        batch_size: int | str | None = None,
        max_batch_size: int | None = None,
        trust_remote_code: bool = False,
        device: str | None = None,
        **load_arguments: Any,
    ) -> None:
        super().__init__()
        if not device or (device == "cuda:0" and not torch.cuda.is_available()):  # the harness's default
            device = "cpu"
        self.model = pretrained if isinstance(pretrained, Model) else load(pretrained, device=device, **load_arguments)
        self.backend = "causal" if self.model.encoder is None else "seq2seq"
        self.max_length = min(stack.settings["context_length"] for stack in self.model.variant.stacks.values())
        self._request_numbers = count()

    @property
    def eot_token_id(self) -> int:
        return [*self.model.tokenizer.end_ids, self.prefix_token_id][0]

    @property
    def prefix_token_id(self) -> int:
        tokenizer = self.model.tokenizer
        if self.backend == "seq2seq":  # `start_id` is the decoder's, and this token goes to the encoder
            bos_id = tokenizer.special_tokens.get(tokenizer.template_tokens.get("bos_token", ""))
            return next(token_id for token_id in (bos_id, *tokenizer.end_ids, 0) if token_id is not None)
        return next(token_id for token_id in (tokenizer.start_id, *tokenizer.end_ids, 0) if token_id is not None)

    @property
    def tokenizer_name(self) -> str:
        return self.model.tokenizer.fingerprint()

    def chat_template(self, chat_template: bool | str = False) -> str | None:
        return self.model.tokenizer.chat_template if chat_template else None

    def apply_chat_template(self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        """Return the chat as text. Without a generation prompt, the text ends inside the last message."""
        text = render_chat(self.model.tokenizer, chat_history, add_generation_prompt=add_generation_prompt)
        if add_generation_prompt:
            return text
        content = chat_history[-1]["content"]
        rendered_content = content if content in text else content.strip()
        return text[: text.rindex(rendered_content) + len(rendered_content)]

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        tokenizer = self.model.tokenizer
        bos_text = tokenizer.decode([self.prefix_token_id])
        has_bos = bos_text in tokenizer.special_tokens and string.startswith(bos_text)
        if add_special_tokens is False or (add_special_tokens is None and has_bos):
            return tokenizer.encode_piece(string)
        return tokenizer.encode(string)

    def _loglikelihood_tokens(self, requests: Sequence[Any], **_: Any) -> list[tuple[float, bool]]:
        pairs = (self._truncate_context(context_ids, continuation_ids) for _, context_ids, continuation_ids in requests)
        return [(result.logprob, result.greedy) for result in likelihoods(self.model, pairs)]

    def loglikelihood_rolling(self, requests: Sequence[Any], disable_tqdm: bool = False) -> list[float]:
        totals = []
        for request in requests:
            token_ids = self.tok_encode(request.args[0])
            windows = lm_eval_utils.get_rolling_token_windows(token_ids, self.prefix_token_id, self.max_length, 1)
            pairs = map(lm_eval_utils.make_disjoint_window, windows)
            totals.append(sum(result.logprob for result in likelihoods(self.model, pairs)))
        return totals

    def generate_until(self, requests: Sequence[Any], disable_tqdm: bool = False) -> list[str]:
        engine = Engine(self.model)
        engine_requests = []
        for request in requests:
            context, generation_kwargs = request.args
            options = self._convert_options(generation_kwargs)
            prompt_ids, options["max_new_tokens"] = self._fit_prompt(
                self.tok_encode(context), options["max_new_tokens"]
            )
            engine_requests.append(engine.submit(prompt_ids, **options))
        return [engine.finish(engine_request)[0].text for engine_request in engine_requests]

    def _truncate_context(self, context_ids: list[int], continuation_ids: list[int]) -> TokenPair:
        if len(continuation_ids) > self.max_length:
            raise ZooError(
                f"a continuation has {len(continuation_ids)} tokens, and the context holds {self.max_length}."
            )
        capacity = self.max_length if self.backend == "seq2seq" else self.max_length + 1 - len(continuation_ids)
        return context_ids[-capacity:], continuation_ids

    def _fit_prompt(self, prompt_ids: list[int], max_new_tokens: int) -> tuple[list[int], int]:
        """Return the end of the prompt and the number of new tokens that together fit in the context."""
        if self.backend == "seq2seq":
            return prompt_ids[-self.max_length :], min(max_new_tokens, self.max_length - 1)
        if max_new_tokens >= self.max_length:  # it would leave nothing of the prompt
            max_new_tokens = max(self.max_length - max(len(prompt_ids), 1), min(256, self.max_length // 2))
        return prompt_ids[max_new_tokens - self.max_length :], max_new_tokens

    def _convert_options(self, generation_kwargs: Mapping[str, Any]) -> dict[str, Any]:
        """Return a task's generation settings as keywords of `generate`, which rejects those that it does not know."""
        settings = normalize_gen_kwargs(dict(generation_kwargs))
        options: dict[str, Any] = dict.fromkeys(self.model.variant.generation.keys() - STRUCTURAL_DEFAULTS)
        options["max_new_tokens"] = settings.pop("max_gen_toks")
        options["stop"] = list(filter(None, settings.pop("until"))) or None
        seed = settings.pop("seed", torch.initial_seed())  # the harness's --seed sets torch's
        if settings.pop("do_sample"):
            options |= {"temperature": 1.0, "seed": derive_seed(seed, next(self._request_numbers))}
        else:
            settings = {name: value for name, value in settings.items() if name not in SAMPLING_OPTIONS}
        if settings.get("num_beams") == 1:
            del settings["num_beams"]
        if isinstance(settings.get("eos_token_id"), int):
            settings["eos_token_id"] = [settings["eos_token_id"]]
        return options | {RENAMED_OPTIONS.get(name, name): value for name, value in settings.items()}


def main() -> None:
    """Run the harness's command line."""
    import_optional("lm_eval.__main__", "harness").cli_evaluate()
