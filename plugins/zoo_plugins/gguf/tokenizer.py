"""The tokenizer that is stored in a GGUF file."""

import tokenizers

import zoo
from zoo_plugins.gguf.header import read_header
from zoo_plugins.gguf.vocabulary_format import CHAT_TEMPLATE_KEY, TOKENIZER_JSON_KEY
from zoo_plugins.gguf.vocabulary_reader import (
    build_backend,
    find_unsupported_feature,
    get_vocabulary_fields,
    list_end_ids,
)
from zoo_plugins.tokenizers.hub import HubTokenizer
from zoo_plugins.tokenizers.hub_config import combine_chat_templates

ROLE_KEYS = {
    "bos_token": "bos_token_id",
    "eos_token": "eos_token_id",
    "unk_token": "unknown_token_id",
    "pad_token": "padding_token_id",
}


class GGUFTokenizer(HubTokenizer):
    """The vocabulary and chat template of a GGUF file. It is saved as, and also opens, the files of `hub`."""

    def read_files(self, files: zoo.Files) -> None:
        if files.file_name is None:
            super().read_files(files)
            return
        metadata = read_header(files.fetch_file(files.file_name)).metadata
        if unsupported_feature := find_unsupported_feature(metadata):
            raise zoo.ZooError(f"{files}: {unsupported_feature}.")
        try:
            fields = get_vocabulary_fields(metadata)
            if TOKENIZER_JSON_KEY in metadata:
                self.backend = tokenizers.Tokenizer.from_str(metadata[TOKENIZER_JSON_KEY])
            else:
                self.backend = build_backend(metadata)
        except Exception as error:  # The tokenizers library raises no narrower type.
            raise zoo.ZooError(f"{files}: the tokenizer metadata is damaged: {error!r}.") from None
        self.chat_template = combine_chat_templates(
            metadata.get(CHAT_TEMPLATE_KEY), metadata.get(f"{CHAT_TEMPLATE_KEY}.tool_use")
        )
        self.model_max_length = None
        self.template_tokens = {role: fields["tokens"][fields[key]] for role, key in ROLE_KEYS.items() if key in fields}
        self.ids = {
            "bos_token_id": fields.get("bos_token_id"),
            "eos_token_id": list_end_ids(fields, self.backend, self.chat_template) or None,
            "pad_token_id": fields.get("padding_token_id"),
        }
