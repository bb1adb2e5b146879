"""Tiny chat models with real templates, whose answers a test can script."""

import zoo
from support import build_tiny_model
from support.chat_templates import TemplateTokenizer, read_template

MINIMAL_TEMPLATE = "{% for m in messages %}{{ m.role[0] }}:{{ m.content }};{% endfor %}a:"
PARSERS_BY_TEMPLATE = {
    "LFM2.5-Instruct": "lfm2",
    "Qwen-Qwen3-0.6B": "hermes",
    "Qwen3.5-4B": "qwen_xml",
    "google-gemma-4-31B-it": "gemma4",
    "ibm-granite-granite-4.0": "hermes",
    "meta-llama-Llama-3.2-3B-Instruct": "llama3",
    "mistralai-Ministral-3-14B-Reasoning-2512": "mistral",
    "mistralai-Mistral-Nemo-Instruct-2407": "mistral_list",
    "openai-gpt-oss-120b": "harmony",
}
QWEN3 = "Qwen-Qwen3-0.6B"


class NamedTemplateTokenizer(TemplateTokenizer):
    def __init__(self, *, template_name: str):
        super().__init__(read_template(template_name))


def build_template_model(template_name, **overrides):
    tokenizer = {"type": NamedTemplateTokenizer, "template_name": template_name}
    return build_tiny_model(tokenizer=tokenizer, vocab_size=300, context_length=4096, n_layers=1, **overrides)


def script_answers(get_answer):
    """Return a processor class that makes the model write `get_answer(prompt_text)` and then EOS.

    It only adds a bias, so a constraint still bans what it would ban.
    """

    class ScriptedAnswer(zoo.Processor):
        def __init__(self, tokenizer, prompt_length, end_tokens):
            self.tokenizer = tokenizer
            self.prompt_length = prompt_length
            self.end_tokens = end_tokens
            self.answer_ids = None

        def __call__(self, logits, token_ids):
            if self.answer_ids is None:
                prompt_text = self.tokenizer.decode(token_ids[0, : self.prompt_length].tolist())
                self.answer_ids = [*self.tokenizer.encode_piece(get_answer(prompt_text)), self.end_tokens[0]]
            index = min(token_ids.shape[1] - self.prompt_length, len(self.answer_ids) - 1)
            logits[:, self.answer_ids[index]] += 1000
            return logits

    return ScriptedAnswer


def script_answer(text):
    return script_answers(lambda _: text)


def answer_weather_question(prompt_text):
    """Return Qwen3's text for two parallel calls or, once their results are in the prompt, for the final answer."""
    if "sunny in Oslo" in prompt_text and "sunny in Rome" in prompt_text:
        return "<think>\nBoth are known.\n</think>\n\nIt is sunny in both."
    calls = [
        f'<tool_call>\n{{"name": "get_weather", "arguments": {{"city": "{city}"}}}}\n</tool_call>'
        for city in ("Oslo", "Rome")
    ]
    return "<think>\nTwo cities.\n</think>\n\n" + "\n".join(calls)
