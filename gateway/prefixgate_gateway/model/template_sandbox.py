"""Runs a chat template in transformers' sandbox, within a budget of time and text.

A thread cannot be stopped from outside, so the checks are compiled into the template. Time is
checked in each loop and macro, and size wherever a value can grow.
"""

import functools
import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextvars import ContextVar
from typing import Any

import jinja2
from jinja2 import nodes
from jinja2.runtime import LoopContext
from jinja2.visitor import NodeTransformer

from prefixgate_gateway.model import template_loops
from prefixgate_gateway.model.loop_rewriting import add_resuming, filter_node
from prefixgate_gateway.model.render_budget import Budget
from prefixgate_gateway.model.template_loops import Trace
from prefixgate_gateway.model.template_values import Namespace, attributes_of

_MAX_UNCHECKED_ITEMS = 64
_CHARS_PER_BIT = 128  # Multiplying numbers takes far longer than copying text of their size.
_DICT_ATTRIBUTES = frozenset(dir(dict))
_LOOP_ATTRIBUTES = frozenset({"first", "last", "index", "index0"})
_SIZED = (str, list, tuple)
_WIDTH = re.compile(r"[%:][-+#<>^= .]{0,3}(\d{1,18})")
_WIDTH_FROM_ARGUMENT = re.compile(r"%[-+# .]{0,3}\*|:[-+#<>^= .]{0,3}\{")
_LOOPING_FILTERS = (
    *("batch", "groupby", "map", "max", "min", "reject", "rejectattr", "select", "selectattr"),
    *("sort", "sum", "unique"),
)

_budget: ContextVar[Budget] = ContextVar("budget")


def parse(source: str) -> nodes.Template:
    """Parses a template's source. Raises jinja2.TemplateSyntaxError."""
    return _environment().parse(source)


def compile_tree(tree: nodes.Template) -> jinja2.Template:
    """Adds the checks to `tree`, and compiles it. Raises jinja2.TemplateSyntaxError."""
    environment = _environment()
    add_resuming(tree)
    return environment.from_string(_AddChecks().visit(tree).set_environment(environment))


def render(
    template: jinja2.Template,
    variables: Mapping[str, object],
    budget: Budget,
    earlier: Trace | None = None,
) -> Trace:
    """Renders the template within `budget`. Its loops go on from `earlier` where they can.

    Raises Stopped, or whatever the template raises.
    """
    trace, pieces = Trace(), []
    budget_token = _budget.set(budget)
    traces_token = template_loops.traces.set((trace, earlier or Trace()))
    try:
        for piece in template.generate(variables):
            pieces.append(piece)
            trace.num_chars += len(piece)
            if trace.num_chars > budget.max_chars:
                budget.check_size(trace.num_chars)
    finally:
        _budget.reset(budget_token)
        template_loops.traces.reset(traces_token)
    trace.text = "".join(pieces)
    return trace


@functools.cache
def _environment() -> jinja2.Environment:
    from transformers.utils.chat_template_utils import _compile_jinja_template

    environment = _compile_jinja_template("").environment.overlay()
    filters = environment.filters = dict(environment.filters)
    filters |= {name: _with_time_checks(filters[name]) for name in _LOOPING_FILTERS}
    filters |= {name: _with_size_check(filters[name], size) for name, size in _FILTER_SIZES.items()}
    filters |= {"tojson": _bounded_json(filters["tojson"]), "join": _bounded_join(filters["join"])}
    filters |= {"_timed": _timed, "_sized": _sized, "_kept": _kept} | template_loops.FILTERS
    environment.globals = environment.globals | {"namespace": Namespace}
    environment.concat = _concat
    environment.intercepted_binops = frozenset(_OPERATOR_SIZES)
    environment.binop_table = environment.binop_table | {
        operator: _with_size_check(environment.binop_table[operator], size)
        for operator, size in _OPERATOR_SIZES.items()
    }
    environment.call = _bounded_call(environment.call)
    environment.getattr = _usual_cases_first(environment)
    bounded: jinja2.Environment = environment
    return bounded


class _AddChecks(NodeTransformer):
    def __init__(self) -> None:
        self._is_buffered = False  # What is printed here is held until its block ends.

    def generic_visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        was_buffered = self._is_buffered
        self._is_buffered |= isinstance(
            node, nodes.Macro | nodes.CallBlock | nodes.AssignBlock | nodes.FilterBlock
        ) or getattr(node, "recursive", False)
        super().generic_visit(node)
        self._is_buffered = was_buffered
        if isinstance(node, nodes.For | nodes.Macro | nodes.CallBlock):
            node.body.insert(0, nodes.ExprStmt(filter_node("_timed", nodes.Const(None))))
        if isinstance(node, nodes.For) and node.test:
            node.test = filter_node("_timed", node.test)
        elif isinstance(node, nodes.Output) and was_buffered:
            node.nodes = [*map(_counting_kept, node.nodes)]
        elif isinstance(node, nodes.List):
            node.items = [*map(_counting_kept, node.items)]
        elif isinstance(node, nodes.Assign) and not isinstance(node.node, nodes.Literal):
            node.node = filter_node("_sized", node.node)
        elif isinstance(node, nodes.Call):  # A macro that calls itself can double its argument.
            node.args = [filter_node("_sized", arg) for arg in node.args]
        elif isinstance(node, nodes.Keyword):
            node.value = filter_node("_sized", node.value)
        return node


def _counting_kept(value: nodes.Expr) -> nodes.Expr:
    return value if isinstance(value, nodes.Literal) else filter_node("_kept", value)


def _timed(value: object) -> object:
    _budget.get().check_time()
    return value


def _sized(value: object) -> object:
    if isinstance(value, _SIZED):
        _budget.get().check_size(len(value))
    return value


def _kept(value: object) -> object:
    if isinstance(value, str):
        _budget.get().keep(len(value))
    return value


def _concat(pieces: Iterable[str]) -> str:
    budget, kept, size = _budget.get(), [], 0
    for piece in pieces:
        kept.append(piece)
        if (size := size + len(piece)) > budget.max_chars:
            budget.check_size(size)
    return "".join(kept)


def _num_injected(function: Callable[..., Any]) -> int:
    """Returns how many arguments Jinja passes before a filter's own: 1 for its context, or 0."""
    return int(hasattr(function, "jinja_pass_arg"))


def _with_time_checks(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps a filter so that it checks the time between the items of a long input."""
    at = _num_injected(function)

    @functools.wraps(function)
    def checked(*args: Any, **kwargs: Any) -> Any:
        items = args[at]
        if isinstance(items, (*_SIZED, dict, range)) and len(items) > _MAX_UNCHECKED_ITEMS:
            args = (*args[:at], map(_timed, items), *args[at + 1 :])
        return function(*args, **kwargs)

    return checked


def _with_size_check(
    function: Callable[..., Any], size_of: Callable[..., int]
) -> Callable[..., Any]:
    """Wraps a filter or an operator so that it checks its result's size before making it."""
    at = _num_injected(function)

    @functools.wraps(function)
    def checked(*args: Any, **kwargs: Any) -> Any:
        _budget.get().check_size(size_of(*args[at:], **kwargs))
        return function(*args, **kwargs)

    return checked


def _bounded_join(join: Callable[..., str]) -> Callable[..., str]:
    @functools.wraps(join)
    def checked(context: Any, items: Any, d: Any = "", attribute: Any = None) -> str:
        return join(context, _checked_items(items, str(d)), d, attribute)

    return checked


def _checked_items(items: Iterable[object], separator: str) -> Iterator[object]:
    budget, size = _budget.get(), 0
    for item in items:
        size += len(separator) + (len(item) if isinstance(item, str) else 1)
        budget.check_size(size)
        budget.check_time()
        yield item


def _bounded_json(tojson: Callable[..., str]) -> Callable[..., str]:
    """Wraps `tojson` so that indented JSON keeps to the budget.

    Indented JSON is written in Python, and can be far longer than its value.
    """

    def checked(x: Any, ensure_ascii: bool = False, indent: Any = None, **layout: Any) -> str:
        if indent is None:
            return tojson(x, ensure_ascii, **layout)
        _budget.get().check_size(_width(indent) * _MAX_UNCHECKED_ITEMS)
        encoder = json.JSONEncoder(ensure_ascii=ensure_ascii, indent=indent, **layout)
        return _concat(str(_timed(piece)) for piece in encoder.iterencode(x))

    return checked


def _bounded_call(call: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps Jinja's `call` so that a string's methods get the checks of the filters they match."""

    def checked(context: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        method = getattr(function, "__wrapped__", function)  # The sandbox wraps `format`.
        if isinstance(text := getattr(method, "__self__", None), str):
            if size_of := _METHOD_SIZES.get(method.__name__):
                _budget.get().check_size(size_of(text, *args, **kwargs))
            elif method.__name__ == "join" and args:
                args = (_checked_items(args[0], text), *args[1:])
        return call(context, function, *args, **kwargs)

    return checked


def _usual_cases_first(environment: jinja2.Environment) -> Callable[[Any, str], Any]:
    """Returns Jinja's `getattr`, with shortcuts for what templates read in every turn.

    They spare `message.role` an exception, and `loop.last` the sandbox's search for private names.
    """
    get = environment.getattr

    def quick_getattr(value: Any, name: str) -> Any:
        kind = type(value)
        if kind is dict and name not in _DICT_ATTRIBUTES:
            return value[name] if name in value else environment.undefined(obj=value, name=name)
        if kind is LoopContext and name in _LOOP_ATTRIBUTES:
            return getattr(value, name)
        if kind is Namespace and name[:1] != "_" and name in (attributes := attributes_of(value)):
            return attributes[name]
        return get(value, name)

    return quick_getattr


def _width(value: object) -> int:
    return value if isinstance(value, int) else len(value) if isinstance(value, str) else 0


def _padded_size(text: object, width: object = 0, *_: object, **__: object) -> int:
    return _width(width)


def _indented_size(text: object, width: object = 4, *_: object, **__: object) -> int:
    return (str(text).count("\n") + 1) * _width(width)


def _replaced_size(text: object, old: object, new: object, *_: object, **__: object) -> int:
    return str(text).count(str(old)) * len(str(new))


def _formatted_size(text: object, /, *args: object, **kwargs: object) -> int:
    text, values = str(text), [*args, *kwargs.values()]
    if not _WIDTH_FROM_ARGUMENT.search(text):
        values = [value for value in values if isinstance(value, str)]
    widths = sum(map(int, _WIDTH.findall(text)))
    return widths + (text.count("%") + text.count("{")) * max(map(_width, values), default=0)


def _remainder_size(left: object, right: object) -> int:
    if not isinstance(left, str):
        return 0
    return (
        _formatted_size(left, *right) if isinstance(right, tuple) else _formatted_size(left, right)
    )


def _product_size(left: object, right: object) -> int:
    if isinstance(left, int) and isinstance(right, int):
        return (left.bit_length() + right.bit_length()) * _CHARS_PER_BIT
    times, repeated = (left, right) if isinstance(left, int) else (right, left)
    return _width(times) * len(repeated) if isinstance(repeated, _SIZED) else 0


def _power_size(base: object, exponent: object) -> int:
    return base.bit_length() * _width(exponent) * _CHARS_PER_BIT if isinstance(base, int) else 0


_Sizes = dict[str, Callable[..., int]]
_OPERATOR_SIZES: _Sizes = {"*": _product_size, "**": _power_size, "%": _remainder_size}
_TEXT_SIZES: _Sizes = {"center": _padded_size, "format": _formatted_size, "replace": _replaced_size}
_FILTER_SIZES: _Sizes = _TEXT_SIZES | {"indent": _indented_size}
_METHOD_SIZES: _Sizes = _TEXT_SIZES | dict.fromkeys(["ljust", "rjust", "zfill"], _padded_size)
