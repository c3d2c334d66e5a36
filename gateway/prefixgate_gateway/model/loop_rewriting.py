"""Finds what each loop of a template reads, and rewrites the loop to run as a `Loop`.

In effect, `{% for m in messages %}{{ ns.n }}{{ messages[loop.index] }}{% endfor %}` becomes:

    {% with state = Loop(messages, {"ns": ns, "messages": messages}, indexed=["messages"]) %}
      {{ state.text }}
      {% for m in state.items %}
        {% if state.skips(loop) %}{% continue %}{% endif %}
        {{ ns.n }}{{ messages[state.note_index(messages, loop.index)] }}
      {% endfor %}
    {% endwith %}
"""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from jinja2 import nodes

# These do not depend on how many items there are beyond the next one.
_LOOP_ATTRIBUTES = {"index", "index0", "first", "last", "previtem", "nextitem", "cycle"}
_ITEMS, _STATE = "_resumed_items", "_resumed_loop"

_loop_numbers = itertools.count()


def add_resuming(tree: nodes.Template) -> None:
    """Rewrites each loop that prints straight into the result, if its reads can be known."""
    if any(map(_compares_identity, tree.find_all(nodes.Test))):
        return  # A remembered value equals the present one, but is another object.
    places = [*_outermost(tree.body)]
    macros = _constant_macros(tree, (body[i] for body, i in places))
    for body, i in places:
        if isinstance(loop := body[i], nodes.For) and _can_resume(loop):
            body[i] = _resuming(loop, macros)


def may_change_its_input(tree: nodes.Template) -> bool:
    """Tells whether there is a `{% set x.y %}` block, which Jinja also lets write into a dict."""
    return any(isinstance(each.target, nodes.NSRef) for each in tree.find_all(nodes.AssignBlock))


def filter_node(name: str, value: Any, *args: Any) -> nodes.Filter:
    """Returns a call of one of our own functions, which the environment has as filters."""
    return nodes.Filter(value, name, [*args], [], None, None, lineno=value.lineno)


def _compares_identity(test: nodes.Test) -> bool:
    return test.name == "sameas" and not all(isinstance(arg, nodes.Const) for arg in test.args)


def _outermost(body: list[Any]) -> Iterator[tuple[list[Any], int]]:
    """Yields the place of each statement that is inside nothing but `if`s."""
    for i, node in enumerate(body):
        if isinstance(node, nodes.If):
            for branch in (node.body, node.elif_, node.else_):
                yield from _outermost(branch)
        else:
            yield body, i


def _constant_macros(
    tree: nodes.Template, outermost: Iterable[nodes.Node]
) -> dict[str, nodes.Macro]:
    """Returns the outermost macros whose names are given to nothing else."""
    definitions = Counter(macro.name for macro in tree.find_all(nodes.Macro))
    definitions.update(name.name for name in tree.find_all(nodes.Name) if name.ctx != "load")
    return {n.name: n for n in outermost if isinstance(n, nodes.Macro) and definitions[n.name] == 1}


def _can_resume(loop: nodes.For) -> bool:
    is_plain = not (loop.recursive or loop.test or loop.else_)
    return is_plain and not any(map(_needs_whole_loop, loop.body))


def _needs_whole_loop(node: nodes.Node) -> bool:
    """Tells whether a part of a loop's body reads what depends on all items, as `loop.length`."""
    match node:
        case nodes.Getattr(node=nodes.Name(name="loop"), attr=attribute):
            return attribute not in _LOOP_ATTRIBUTES
        case nodes.Name(name="loop"):
            return True
    inner_body = ("body",) if isinstance(node, nodes.For) else ()  # has a `loop` of its own
    return any(map(_needs_whole_loop, node.iter_child_nodes(exclude=inner_body)))


def _resuming(loop: nodes.For, macros: Mapping[str, nodes.Macro]) -> nodes.With:
    def state() -> nodes.Name:
        return nodes.Name(_STATE, "load")

    body = nodes.Scope(loop.body)
    reads = _reads(body, own=[loop.target])
    for name in (unread := [*reads]):  # A macro reads variables too, and may call other macros.
        if macro := macros.get(name):
            more = _reads(macro, own=macro.args)
            unread += more.keys() - reads.keys()
            reads += more

    lookups: dict[str, list[nodes.Getitem]] = {}
    for each in body.find_all(nodes.Getitem):
        if isinstance(each.node, nodes.Name) and not isinstance(each.arg, nodes.Slice):
            lookups.setdefault(each.node.name, []).append(each)
    assigned = {name.name for name in body.find_all(nodes.Name) if name.ctx != "load"}
    indexed = tuple(n for n in lookups if len(lookups[n]) == reads[n] and n not in assigned)
    for name in indexed:
        for each in lookups[name]:
            each.arg = filter_node("_note_index", state(), nodes.Name(name, "load"), each.arg)

    values = nodes.Dict([_variable(name, name in macros) for name in reads])
    arguments = nodes.Const(next(_loop_numbers)), values, nodes.Const(indexed)
    start = filter_node("_loop", nodes.Name(_ITEMS, "load"), *arguments)
    skip = filter_node("_skips", state(), nodes.Name("loop", "load"))
    items, loop.iter = loop.iter, filter_node("_items", state())
    loop.body.insert(0, nodes.If(skip, [nodes.Continue()], [], []))
    statements = [
        nodes.Assign(nodes.Name(_STATE, "store"), start),
        nodes.Output([filter_node("_text", state())]),
        loop,
    ]
    # Inside `with`, the variables mean what they mean in the loop's body. Reading them outside it
    # would change how Jinja looks them up.
    rewritten = nodes.With([nodes.Name(_ITEMS, "param")], [items], statements)
    rewritten.set_lineno(loop.lineno)
    return rewritten


def _reads(node: nodes.Node, own: Iterable[nodes.Node]) -> Counter[str]:
    """Counts the uses of each variable in `node`, but for its `own`, which hide any others."""
    names: Iterator[Any] = node.find_all((nodes.Name, nodes.NSRef))
    reads = Counter(n.name for n in names if getattr(n, "ctx", "load") == "load")
    for name in ("loop", *(each.name for each in nodes.Scope([*own]).find_all(nodes.Name))):
        del reads[name]
    return reads


def _variable(name: str, is_macro: bool) -> nodes.Pair:
    """Returns a variable's name and value. A macro is a new object in each rendering."""
    value: nodes.Expr = nodes.Name(name, "load")
    return nodes.Pair(nodes.Const(name), filter_node("_unless_macro", value) if is_macro else value)
