"""Real chat templates on a small byte-level tokenizer, and chats to render with them."""

import re

import zoo
from support import get_shared_path

TEMPLATE_NAMES = [
    "HuggingFaceTB-SmolLM3-3B",
    "LFM2.5-Instruct",
    "Qwen-Qwen3-0.6B",
    "Qwen3.5-4B",
    "google-gemma-2-2b-it",
    "google-gemma-4-31B-it",
    "ibm-granite-granite-4.0",
    "meta-llama-Llama-3.2-3B-Instruct",
    "microsoft-Phi-3.5-mini-instruct",
    "mistralai-Ministral-3-14B-Reasoning-2512",
    "mistralai-Mistral-Nemo-Instruct-2407",
    "openai-gpt-oss-120b",
]
SPECIAL_TOKEN_PATTERN = r"<\|\w+\|?>|<\w+\|>|<(?:start|end)_of_turn>|\[/?[A-Z_]{4,}\]"
WEATHER_TOOL = {
    "type": "function",
    "function": {
        "name": "get_weather",
        "description": "Return the weather in a city.",
        "parameters": {
            "type": "object",
            "properties": {"city": {"type": "string", "description": "The city."}},
            "required": ["city"],
        },
    },
}
WEATHER_CALL = {
    "type": "function",
    "function": {"name": "get_weather", "arguments": {"city": "Oslo"}},
    "id": "call00001",
}


class TemplateTokenizer(zoo.Tokenizer):
    """One token for each byte, and one for each special token that the template mentions."""

    def __init__(self, template):
        self.chat_template = template
        names = ["<s>", "</s>", *sorted(set(re.findall(SPECIAL_TOKEN_PATTERN, template)))]
        self.special_tokens = {name: 256 + index for index, name in enumerate(names)}
        self.vocabulary = [bytes([byte]) for byte in range(256)] + [name.encode() for name in names]
        self.vocab_size = len(self.vocabulary)
        self.template_tokens = {"bos_token": "<s>", "eos_token": "</s>"}
        self.start_id = 256
        self.end_ids = [257]

    def encode(self, text):
        return self.encode_piece(text)

    def encode_piece(self, text, special=True):
        pattern = f"({'|'.join(map(re.escape, self.special_tokens))})"
        token_ids = []
        for index, piece in enumerate(re.split(pattern, text) if special else [text]):
            token_ids += [self.special_tokens[piece]] if index % 2 else piece.encode()
        return token_ids

    def decode(self, ids, skip_special=False):
        kept_ids = [token_id for token_id in ids if token_id < (256 if skip_special else self.vocab_size)]
        return b"".join(self.vocabulary[token_id] for token_id in kept_ids).decode(errors="replace")


def read_template(name):
    return get_shared_path(f"chat_templates/{name}.jinja").read_text(encoding="utf-8")


def build_template_tokenizer(name):
    return TemplateTokenizer(read_template(name))


def build_chat(*, has_system=False, has_tool_call=False):
    """Return a three-turn chat. With `has_tool_call`, the second answer follows a call and its result."""
    messages = [{"role": "system", "content": "SYSTEM rule"}] if has_system else []
    for turn_number in (1, 2, 3):
        messages.append({"role": "user", "content": f"QUESTION {turn_number}"})
        if has_tool_call and turn_number == 2:
            messages.append({"role": "assistant", "content": "", "tool_calls": [WEATHER_CALL]})
            messages.append({"role": "tool", "content": "RESULT sunny", "tool_call_id": WEATHER_CALL["id"]})
        messages.append({"role": "assistant", "content": f"ANSWER {turn_number}"})
    return messages
