"""Runs a chat template, which is third-party code, in Jinja's sandbox with limits on its steps, time and sizes."""

import functools
import json
import re
import time
from collections.abc import Callable, ItemsView, Iterable, Iterator, Mapping, Sequence, ValuesView
from contextvars import ContextVar
from datetime import datetime
from typing import Any, NoReturn, cast

import jinja2
import jinja2.ext
from jinja2 import nodes
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace
from jinja2.visitor import NodeTransformer

from zoo.errors import ZooError

MAX_STEPS = 2_000_000  # loop iterations, calls and operations in one rendering
MAX_CPU_SECONDS = 5
MAX_VALUE_SIZE = 2**25  # characters in one value, including the output
MAX_INTEGER_BITS = 4096
CHARACTERS_PER_STEP = 256  # creating a long string costs several steps, which bounds the total memory
STEPS_PER_CLOCK_CHECK = 256
PADDING_OPERATIONS = frozenset({"center", "ljust", "rjust", "zfill", "batch", "slice", "round", "to_bytes"})
EXPANDING_FILTERS = ("batch", "center", "format", "indent", "join", "replace", "round", "slice")


def render_template(template: str, variables: Mapping[str, Any]) -> str:
    """Return the output of the Jinja source `template`, with the filters and functions that hub templates expect.

    Raises:
        ZooError: If the template calls `raise_exception` or exceeds a limit. Other exceptions are the template's own.
    """
    reset_token = _current_budget.set(_Budget())
    try:
        return _concatenate_pieces(_compile_template(template).generate(variables))
    finally:
        _current_budget.reset(reset_token)


class _Budget:
    """The steps and CPU time that one rendering has used."""

    def __init__(self) -> None:
        self.step_count = 0
        self.next_check = STEPS_PER_CLOCK_CHECK
        self.deadline = time.thread_time() + MAX_CPU_SECONDS

    def charge_steps(self, step_count: int) -> None:
        self.step_count += step_count
        if self.step_count < self.next_check:
            return
        self.next_check = self.step_count + STEPS_PER_CLOCK_CHECK
        if self.step_count > MAX_STEPS:
            raise ZooError(f"it exceeds the limit of {MAX_STEPS:,} steps.")
        if time.thread_time() > self.deadline:
            raise ZooError(f"it exceeds the limit of {MAX_CPU_SECONDS} seconds of CPU time.")


_current_budget: ContextVar[_Budget] = ContextVar("template_budget")


def _check_size(size: int) -> None:
    if size > MAX_VALUE_SIZE:
        raise ZooError(f"it creates a value that exceeds the limit of {MAX_VALUE_SIZE:,} characters.")


def _measure_size(value: Any) -> int:
    """Return about how many characters `value` has when printed, and charge one step for each element visited."""
    if isinstance(value, str | bytes):
        return len(value)
    if isinstance(value, dict):
        value = value.items()
    if not isinstance(value, list | tuple | ItemsView | ValuesView):
        return 1
    _current_budget.get().charge_steps(len(value))
    return sum(_measure_size(element) + 1 for element in value)


def _charge_value[T](value: T) -> T:
    size = _measure_size(value)
    _check_size(size)
    _current_budget.get().charge_steps(1 + size // CHARACTERS_PER_STEP)
    return value


def _charge_iterations[T](iterable: Iterable[T]) -> Iterator[T]:
    budget = _current_budget.get()
    for element in iterable:
        budget.charge_steps(1)
        yield element


def _concatenate_pieces(pieces: Iterable[str]) -> str:
    collected = []
    size = 0
    for piece in pieces:
        size += len(piece)
        _check_size(size)
        collected.append(piece)
    return "".join(collected)


def _estimate_growth(operation: str, subject: Any, arguments: Sequence[Any]) -> int:
    """Return an upper bound on the characters that a filter or method adds to `subject`, before it allocates them."""
    largest_integer = max((abs(argument) for argument in arguments if isinstance(argument, int)), default=0)
    longest_string = max((len(argument) for argument in arguments if isinstance(argument, str)), default=0)
    if operation in PADDING_OPERATIONS:
        return largest_integer
    if operation in ("indent", "expandtabs"):
        line_count = 1 + len(re.findall(r"[^\S ]", str(subject)))
        return line_count * max(largest_integer, longest_string)
    if operation == "replace" and len(arguments) >= 2:
        return str(subject).count(str(arguments[0])) * len(str(arguments[1]))
    if operation == "join":
        return len(subject) * longest_string
    if operation == "format":
        fields = re.findall(r"%[^%a-zA-Z(]*|\{[^}]*", str(subject))
        widths = [int(digits) for field in fields for digits in re.findall(r"\d+", field)]
        return sum(widths) + len(fields) * (largest_integer + _measure_size(arguments))
    return 0


def _limit_filter(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    subject_index = 1 if hasattr(function, "jinja_pass_arg") else 0  # Jinja passes such a filter its context first

    @functools.wraps(function)
    def apply_filter(*args: Any, **kwargs: Any) -> Any:
        subject, *arguments = args[subject_index:]
        if name == "join":
            subject = _charge_value(list(subject))
        _check_size(_estimate_growth(name, subject, [*arguments, *kwargs.values()]))
        return function(*args[:subject_index], subject, *arguments, **kwargs)

    return apply_filter


def _format_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | str | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """The `tojson` filter of hub templates, which unlike Jinja's does not escape HTML."""
    if indent is None and separators is None:
        return json.dumps(value, ensure_ascii=ensure_ascii, sort_keys=sort_keys)
    _check_size(indent if isinstance(indent, int) else 0)
    encoder = json.JSONEncoder(ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)
    return _concatenate_pieces(encoder.iterencode(value))


def _raise_exception(message: str) -> NoReturn:
    raise ZooError(message)


def _format_current_time(date_format: str) -> str:
    if re.search(r"%\D?\d{3}", date_format):
        raise ZooError(f"strftime_now does not accept the field width in {date_format!r:.60}.")
    return datetime.now().strftime(date_format)


class _OpaqueNamespace(Namespace):
    """Does not print its attributes, whose total size is not limited."""

    def __repr__(self) -> str:
        return "<Namespace>"


class _GenerationTag(jinja2.ext.Extension):
    """Accepts `{% generation %}`, which marks the assistant's text in some templates and adds no output."""

    tags = {"generation"}

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


class _BudgetInstrumenter(NodeTransformer):
    """Rewrites a syntax tree so that every loop iteration and every new value is charged to the budget."""

    def visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        self.generic_visit(node)
        if isinstance(node, nodes.For):
            node.iter = self._wrap_in_filter(node.iter, "charge_iterations")
        if isinstance(node, nodes.Concat):
            return self._wrap_in_filter(self._wrap_in_filter(nodes.List(node.nodes), "join"), "charge_value")
        is_tuple_value = isinstance(node, nodes.Tuple) and node.ctx == "load"
        if isinstance(node, nodes.Filter | nodes.List | nodes.Dict) or is_tuple_value:
            return self._wrap_in_filter(node, "charge_value")
        return node

    @staticmethod
    def _wrap_in_filter(node: nodes.Node, filter_name: str) -> nodes.Filter:
        return nodes.Filter(node, filter_name, [], [], None, None)


class _LimitedEnvironment(ImmutableSandboxedEnvironment):
    """Checks the size of the result of an operator or a method before computing it."""

    intercepted_binops = frozenset({"+", "*", "**", "%"})
    concat = staticmethod(_concatenate_pieces)

    def __init__(self) -> None:
        super().__init__(trim_blocks=True, lstrip_blocks=True, extensions=[jinja2.ext.loopcontrols, _GenerationTag])
        # These expand their input without a simple bound, and only serve web pages.
        del self.globals["lipsum"], self.filters["urlize"], self.filters["wordwrap"]
        self.globals["namespace"] = _OpaqueNamespace
        self.globals["raise_exception"] = _raise_exception
        self.globals["strftime_now"] = _format_current_time
        self.filters["tojson"] = _format_json
        self.filters["charge_value"] = _charge_value
        self.filters["charge_iterations"] = _charge_iterations
        for name in EXPANDING_FILTERS:
            self.filters[name] = _limit_filter(name, self.filters[name])

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        return attr not in ("encode", "format_map", "translate") and super().is_safe_attribute(obj, attr, value)

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        method = getattr(function, "__wrapped__", function)  # the sandbox wraps `str.format`
        subject = getattr(method, "__self__", None)
        if isinstance(subject, str) and method.__name__ == "join" and args:
            args = (_charge_value(list(args[0])), *args[1:])
            _check_size(_estimate_growth("join", args[0], [subject]))
        elif isinstance(subject, str | int):
            _check_size(_estimate_growth(method.__name__, subject, [*args, *kwargs.values()]))
        return _charge_value(super().call(context, function, *args, **kwargs))

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if isinstance(left, int) and isinstance(right, int):
            bit_count = left.bit_length() * right if operator == "**" else left.bit_length() + right.bit_length()
            if bit_count > MAX_INTEGER_BITS:
                raise ZooError(f"it creates an integer that exceeds the limit of {MAX_INTEGER_BITS:,} bits.")
        elif operator == "*" and isinstance(right, int):
            _check_size(_measure_size(left) * right)
        elif operator == "*" and isinstance(left, int):
            _check_size(_measure_size(right) * left)
        elif operator == "%" and isinstance(left, str):
            _check_size(_estimate_growth("format", left, right if isinstance(right, tuple) else [right]))
        return _charge_value(super().call_binop(context, operator, left, right))


@functools.lru_cache(maxsize=16)
def _compile_template(template: str) -> jinja2.Template:
    environment = _LimitedEnvironment()
    syntax_tree = _BudgetInstrumenter().visit(environment.parse(template))
    syntax_tree.set_environment(environment)
    syntax_tree.set_lineno(1)
    return environment.from_string(cast(nodes.Template, syntax_tree))
