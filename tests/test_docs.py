"""Runs each page's `python`, `sh` and `toml` blocks in order, and checks that the docs cover the product."""

import ast
import inspect
import json
import re
import shlex
import sys
import textwrap
import tomllib
from pathlib import Path

import pytest
import torch

import zoo
import zoo.plugin_api
from support import ARITHMETIC_CORPUS, ROOT, build_tiny_model, require_hub, run_cli
from support.datasets import CHATML_TEMPLATE

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
SHORTENING_FLAGS = {"train": "--steps 1", "distill": "--steps 1", "ablate": "--steps 1 --seeds 1 --jobs 1"}
PAGES_WITH_A_SMALL_GPT2 = ("training.md", "compression.md", "data.md", "evaluation.md")
PUBLIC_OBJECTS = [(module, name) for module in (zoo, zoo.plugin_api) for name in module.__all__]


def simulate_editable_install(project_directory, monkeypatch):
    """Write the metadata that pip would. `.ci/run` tests a real installation."""
    project = tomllib.loads((project_directory / "pyproject.toml").read_text())["project"]
    metadata_directory = project_directory / "installed-1.dist-info"
    metadata_directory.mkdir()
    (metadata_directory / "METADATA").write_text(f"Name: {project['name']}\nVersion: 1\n")
    entry_points = "".join(f"{name} = {target}\n" for name, target in project["entry-points"]["zoo"].items())
    (metadata_directory / "entry_points.txt").write_text(f"[zoo]\n{entry_points}")
    monkeypatch.syspath_prepend(project_directory.absolute())


def run_shell_line(line, monkeypatch):
    program, *arguments = shlex.split(line, comments=True) or [""]
    if program == "pip":
        simulate_editable_install(Path(arguments[-1]), monkeypatch)
    elif program == "zoo":
        result = run_cli(*arguments, *SHORTENING_FLAGS.get(arguments[0], "").split())
        assert result.exit_code == 0, f"{line}\n{result.output}"


def run_code_block(language, code, page, namespace, monkeypatch):
    if file_comment := re.match(r"# (\S+\.py)\n", code):
        Path(file_comment[1]).write_text(code)
        module_name = file_comment[1].partition("/")[2].removesuffix(".py").replace("/", ".")
        sys.modules.pop(module_name, None)
    elif language == "python":
        exec(compile(code, page, "exec"), namespace)
    elif language == "toml":
        Path("registry.toml").write_text(code)
    elif language == "sh":
        for line in code.replace("\\\n", " ").splitlines():
            run_shell_line(line, monkeypatch)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run(page, monkeypatch):
    require_hub()
    Path("my-notes").mkdir()
    for name in ("shakespeare.txt", "held-out.txt", "my-notes/a.txt"):
        Path(name).write_text(ARITHMETIC_CORPUS[:4000] + "To be, or not to be")
    if page.name in PAGES_WITH_A_SMALL_GPT2:
        build_tiny_model(tokenizer="gpt2", vocab_size=50257, n_layers=4).save("small-gpt2")
        Path("registry.toml").write_text(f"variants.gpt2.weights = {json.dumps('small-gpt2')}")
    if page.name == "fine-tuning.md":
        build_tiny_model(chat_template=CHATML_TEMPLATE, context_length=256).save("small-chat")
        Path("registry.toml").write_text('variants.smollm2-135m-instruct.weights = "small-chat"')

    namespace = {}
    with torch.enable_grad():  # Restores the mode if a page changes it.
        for language, code in re.findall(r"```(\w+)\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL):
            run_code_block(language, code, page, namespace, monkeypatch)


@pytest.mark.parametrize("page", sorted(ROOT.glob("*.md")), ids=lambda page: page.name)
def test_links_outside_the_site_resolve(page):
    """The strict build of the site checks the links inside docs/."""
    links = re.findall(r"\]\(([^)#:]+)[)#]", page.read_text(encoding="utf-8"))
    assert [link for link in links if not (page.parent / link).exists()] == []


def test_docs_name_every_builtin_part():
    text = "".join(page.read_text(encoding="utf-8") for page in PAGES)
    entries = zoo.Registry().list_plugin_entries("gpt-zoo")
    names = [name for kind, kind_names in entries.items() if kind != "variant" for name in kind_names]
    assert [name for name in names if not re.search(rf"\b{name}\b", text)] == []


def test_reference_lists_every_public_name():
    listed_names = re.findall(r"^::: zoo\.(\w+)", (ROOT / "docs" / "reference.md").read_text(), re.MULTILINE)
    assert set(zoo.__all__) - set(listed_names) == set()


def test_site_navigation_lists_every_page():
    navigation = (ROOT / "zensical.toml").read_text()
    assert [page.name for page in ROOT.glob("docs/*.md") if f'"{page.name}"' not in navigation] == []


def list_undocumented_members(definition):
    """Return a class's public methods and attributes that have no docstring, and no entry in the class's."""
    class_docstring = ast.get_docstring(definition) or ""
    documented_names = set(re.findall(r"^\s+(\w+):", class_docstring, re.MULTILINE))
    member_names = set()
    for node, next_node in zip(definition.body, [*definition.body[1:], None], strict=True):
        if isinstance(node, ast.FunctionDef):
            name, has_docstring = node.name, ast.get_docstring(node) is not None
        elif isinstance(node, ast.AnnAssign | ast.Assign):
            name = ast.unparse(node.target if isinstance(node, ast.AnnAssign) else node.targets[0])
            has_docstring = isinstance(next_node, ast.Expr) or "define_option" in ast.unparse(node)
        else:
            continue
        member_names.add(name)
        if has_docstring:
            documented_names.add(name)
    return [name for name in member_names - documented_names if not name.startswith("_") and name != "extra_repr"]


def test_every_public_function_class_and_member_has_a_docstring():
    undocumented_names = []
    for module, name in PUBLIC_OBJECTS:
        value = getattr(module, name)
        if not (inspect.isclass(value) or inspect.isfunction(value)):
            continue
        definition = ast.parse(textwrap.dedent(inspect.getsource(value))).body[0]
        if ast.get_docstring(definition) is None:
            undocumented_names.append(name)
        is_keyword_dictionary = isinstance(value, type) and issubclass(value, dict)
        if inspect.isclass(value) and not is_keyword_dictionary:
            undocumented_names += [f"{name}.{member}" for member in list_undocumented_members(definition)]
    assert undocumented_names == [], ", ".join(undocumented_names)
