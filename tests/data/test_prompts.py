import io
import json
from pathlib import Path

import pytest

from support import raises_zoo_error
from zoo.data.prompts import PromptFile

PROMPTS = ["One, two", "[INST] three"]
CONTENTS = {
    "p.txt": "One, two\n\n[INST] three\n",
    "p.json": json.dumps(PROMPTS, indent=2),
    "p.jsonl": "\n".join(json.dumps({"Prompt": prompt, "id": 1}) for prompt in PROMPTS),
    "strings.jsonl": "\n".join(map(json.dumps, PROMPTS)),
    "p.csv": 'id,prompt\n1,"One, two"\n2,[INST] three\n',
}


def read_prompts(source, **options):
    with PromptFile(source, **options) as prompt_file:
        return list(prompt_file)


@pytest.mark.parametrize("name", CONTENTS)
def test_every_format_gives_the_same_prompts_from_a_file_and_from_a_pipe(name):
    Path(name).write_text(CONTENTS[name])
    assert read_prompts(Path(name)) == PROMPTS
    assert read_prompts(io.BytesIO(CONTENTS[name].encode())) == PROMPTS


def test_json_lines_may_hold_token_ids():
    Path("p.jsonl").write_text('[1, 2]\n{"prompt": [3]}\n')
    assert read_prompts(Path("p.jsonl")) == [[1, 2], [3]]


def test_unknown_csv_header_is_not_a_prompt():
    Path("p.csv").write_text("Question\nWhy?\n")
    assert read_prompts(Path("p.csv"), column="Question") == ["Why?"]
    with raises_zoo_error('p.csv, line 2: there is no column "prompt". It has: question'):
        read_prompts(Path("p.csv"))
