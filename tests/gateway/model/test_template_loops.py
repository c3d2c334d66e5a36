"""A loop that goes on from an earlier rendering prints what it would have printed anyway."""

import random

import pytest
from transformers.utils.chat_template_utils import _compile_jinja_template

from prefixgate.internal.config.checkpoint import Checkpoint
from prefixgate_gateway.model import template_sandbox
from prefixgate_gateway.model.render_budget import Budget
from prefixgate_gateway.model.tokenizer import Tokenizer
from tests.support.templates import PLAIN, copy_with


def loop(body, before="", after="", items="messages"):
    return f"{before}{{% for m in {items} %}}{{{{ seen(m) }}}}{body};{{% endfor %}}{after}"


NS = "{% set ns = namespace(n=0, all=[]) %}"
SAVES_WORK = {
    "plain": loop("{{ m.text }}"),
    "position": loop("{{ loop.index }}{{ loop.first }}{{ loop.last }}{{ loop.cycle(1, 2, 3) }}"),
    "neighbours": loop("{{ loop.previtem }}{{ loop.nextitem }}"),
    "looks both ways": loop(
        "{{ messages[loop.index0 - 1] if not loop.first }}{{ messages[loop.index + 1] }}"
    ),
    "slice": loop("{{ m.text }}{{ messages[loop.index] }}", items="messages[1:]"),
    "range": loop("{{ messages[m].text }}", items="range(messages | length)"),
    "counts": loop("{% set ns.n = ns.n + m.text | length %}{{ ns.n }}", NS, "{{ ns.n }}"),
    "collects": loop("{% set ns.all = ns.all + [m.text] %}", NS, "{{ ns.all | join }}{{ ns }}"),
    "count before it": loop("{{ m.text }}", "{{ messages | length }}", "{{ messages[-1] }}"),
    "macros": loop(
        "{{ a(m) }}",
        "{% macro b() %}{{ option }}{% endmacro %}{% macro a(m) %}{{ m }}{{ b() }}{% endmacro %}",
    ),
    "macro that counts": loop(
        "{{ a() }}", NS + "{% macro a() %}{% set ns.n = ns.n + 1 %}{{ ns.n }}{% endmacro %}"
    ),
    "inner loop": loop("{% for c in m.text %}{{ loop.length }}{% endfor %}{{ loop.index }}"),
    "own variables": loop("{{ x }}{% set x = m.text %}{{ x }}", "{% set x = 1 %}", "{{ x }}"),
    "variable set after it": loop("{{ option }}", after="{% set option = 5 %}{{ option }}"),
    "list set after it": loop("{{ m.text }}", after="{% set messages = [] %}{{ messages }}"),
    "continue": loop("{% if m.value %}{% continue %}{% endif %}{{ m.text }}"),
    "in a branch": loop("{{ m.value }}", "{% if not messages %}{% elif 1 %}", "{% endif %}"),
    "twice": loop("{{ m.text }}") + loop("{{ m.value | tojson }}"),
}
READS_MORE = {
    "length": loop("{{ loop.length }}"),
    "from the end": loop("{{ loop.revindex }}"),
    "loop as a value": loop("{% set it = loop %}{{ it.revindex0 }}"),
    "outer loop in an inner one": loop(
        "{% for c in 'ab' if loop.revindex > 9 %}{{ c }}{% endfor %}"
    ),
    "changed": loop("{{ loop.changed(m.value) }}"),
    "count": loop("{{ messages | length > 30 }}"),
    "count in a variable": loop(
        "{{ m.text if loop.index > n - 9 }}", "{% set n = messages | length %}"
    ),
    "count in a macro": loop("{{ a() }}", "{% macro a() %}{{ messages | length }}{% endmacro %}"),
    "macro by another name": loop(
        "{{ b() }}", "{% macro a() %}{{ messages[-1] }}{% endmacro %}{% set b = a %}"
    ),
    "one of two macros": loop(
        "{{ a() }}",
        "{% if messages[-1].value %}{% macro a() %}1{% endmacro %}"
        "{% else %}{% macro a() %}2{% endmacro %}{% endif %}",
    ),
    "last item": loop("{{ messages[-1].text }}"),
    "wraps round": loop("{{ messages[loop.index0 - 1].text }}"),
    "far ahead": loop("{{ messages[loop.index + 8] }}"),
    "the rest": loop("{{ messages[loop.index:] | selectattr('value') | list | length }}"),
    "latest items": loop("{{ m.text }}", items="messages[-12:]"),
    "reversed": loop("{{ m.text }}", items="messages[::-1]"),
    "generator": loop("{{ m.text }}", items="messages | selectattr('value')"),
    "filtered": loop("{{ loop.index }}{{ loop.last }}", items="messages if m.value"),
    "break": loop("{{ m.text }}{% if m.value is none %}{% break %}{% endif %}"),
    "earlier pass": loop(
        "{{ loop.index > ns.n }}",
        NS + loop("{% if m.value %}{% set ns.n = loop.index %}{% endif %}"),
    ),
    "cycler": loop("{{ c.next() }}", "{% set c = cycler(1, 2, 3) %}", "{{ c.next() }}"),
    "cycler made in it": loop(
        "{% if loop.first %}{% set ns.c = cycler(1, 2, 3) %}{% endif %}{{ ns.c.next() }}", NS
    ),
    "namespace in a list": loop(
        "{% set it = all[0] %}{% set it.n = it.n + 1 %}", NS + "{% set all = [ns] %}", "{{ ns.n }}"
    ),
    "two names for a namespace": loop(
        "{% set ns.n = ns.n + 1 %}{{ b.n }}",
        NS + "{% set b = ns if messages[-1].value else namespace(n=0, all=[]) %}",
    ),
    "identity": loop(
        "{% if loop.first %}{% set ns.n = m %}{% endif %}{{ ns.n is sameas messages[0] }}", NS
    ),
    "else": loop("{% if loop.index > 3 %}{% continue %}{% endif %}{% else %}none"),
    "buffered": loop("{{ m.text }}", "{% set all %}", "{% endset %}{{ all | reverse }}"),
}
# These are equal in Python, and a template can tell them apart.
VALUES = [1, True, 1.0, 0, 0.0, -0.0, False, None, {"a": 1, "b": 2}, {"b": 2, "a": 1}]


class Template:
    def __init__(self, source):
        self._ours = template_sandbox.compile_tree(template_sandbox.parse(source))
        self._original = _compile_jinja_template(source)
        self._trace = None
        self.num_iterations = 0
        self._seen = self._count  # Each reading of a method makes another object.

    def check(self, messages, option=0):
        """Renders after the last rendering, and compares with transformers' own template."""
        variables = {"messages": messages, "option": option, "seen": self._seen}
        expected, self.num_iterations = self._original.render(variables), 0
        self._trace = template_sandbox.render(self._ours, variables, Budget(0), self._trace)
        assert self._trace.text == expected

    def _count(self, _):
        self.num_iterations += 1
        return ""


def message(rng):
    return {"text": "x" * rng.randrange(3) + str(rng.randrange(99)), "value": rng.choice(VALUES)}


@pytest.mark.parametrize("name", SAVES_WORK | READS_MORE)
def test_the_text_is_the_same_through_any_change(name):
    rng, template = random.Random(name), Template((SAVES_WORK | READS_MORE)[name])
    messages, option = [message(rng)], 0
    for _ in range(150):
        messages = [dict(each) for each in messages] if rng.random() < 0.2 else [*messages]
        near_the_end = max(0, len(messages) - 1 - rng.randrange(7))
        match rng.choice(["add"] * 5 + ["edit", "edit", "fork", "trim", "option", "repeat"]):
            case "add":
                messages += [message(rng) for _ in range(rng.randint(1, 3))]
            case "edit":
                at = rng.choice([near_the_end, rng.randrange(len(messages))])
                value = messages[at]["value"]
                messages[at] = messages[at] | {
                    "value": rng.choice([v for v in VALUES if v == value])
                }
            case "fork":
                del messages[near_the_end + 1 :]
            case "trim":
                del messages[1 : len(messages) // 3]
            case "option":
                option = rng.choice(VALUES)
        template.check(messages, option)


@pytest.mark.parametrize("name", SAVES_WORK)
def test_a_next_turn_runs_only_the_last_iterations(name):
    rng, template = random.Random(name), Template(SAVES_WORK[name])
    messages = [message(rng) for _ in range(200)]
    template.check(messages[:180])
    assert template.num_iterations >= 179
    for end in range(182, 200, 2):
        template.check(messages[:end])
        assert template.num_iterations <= 6


def test_a_template_that_fails_the_probe_is_always_rendered_whole(tiny_model, tmp_path):
    def can_resume(template):
        checkpoint = Checkpoint(copy_with(tiny_model, tmp_path, template))
        return Tokenizer(checkpoint).template.can_resume

    assert can_resume(PLAIN)
    assert not can_resume(PLAIN.replace("{{ m.role }}", "{{ range(99999) | random }}"))
