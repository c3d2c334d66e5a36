"""Rendering has a bound on time and text, whatever a request makes a template do."""

import threading
import tracemalloc

import pytest

from prefixgate_gateway.model import render_budget, template_sandbox
from prefixgate_gateway.model.render_budget import Budget, OverBudget, Stopped
from prefixgate_gateway.request.inline import NeedsThread, on_event_loop

NUMBERS = {"n": 10**5, "huge": 10**11}
TEXTS = {"text": "x" * 20_000, "lines": "\n" * 20_000}
ENDLESS = "{% for i in range(n) %}{% for j in range(n) %}{% endfor %}{% endfor %}"


def render(source):
    template = template_sandbox.compile_tree(template_sandbox.parse(source))
    return template_sandbox.render(template, NUMBERS | TEXTS, Budget(0)).text


@pytest.mark.parametrize(
    "source",
    [
        ENDLESS,
        "{% for i in range(n) if text.count('x' ~ i) %}{% endfor %}",
        "{% macro f(i) %}{{ f(i - 1) ~ f(i - 1) if i }}{% endmacro %}{{ f(60) }}",
        "{{ (text * 100) | map('tojson') | list | length }}",
        "{{ ([[1]] * n) | sum(start=[]) | length }}",
    ],
)
def test_time_is_bounded(source, monkeypatch):
    monkeypatch.setattr(render_budget, "MAX_SECONDS", 0.01)
    with pytest.raises(OverBudget, match="takes more than"):
        render(source)


@pytest.mark.parametrize(
    "source",
    [
        "{% for c in text %}{{ text ~ c }}{% endfor %}",
        "{% macro f() %}{% for c in text %}{{ text ~ c }}{% endfor %}{% endmacro %}{{ f() }}",
        "{% set all %}{% for c in text %}{{ text ~ c }}{% endfor %}{% endset %}",
        "{% set ns = namespace(s=text) %}"
        "{% for c in text %}{% set ns.s = ns.s + ns.s %}{% endfor %}",
        "{% set ns = namespace(l=[]) %}"
        "{% for c in text %}{% set ns.l = ns.l + [text ~ c] %}{% endfor %}",
        "{% macro f(s) %}{{ f(s ~ s) }}{% endmacro %}{{ f(text) }}",
        "{{ ' ' * huge }}",
        "{{ huge * [1] }}",
        "{{ 9 ** huge }}",
        "{{ text | replace('x', text) }}",
        "{{ text.replace('', text) }}",
        "{{ text | join(text) }}",
        "{{ text.join(text) }}",
        "{{ lines | indent(n, blank=true) }}",
        "{{ 'a' | center(huge) }}",
        "{{ 'a'.ljust(huge) }}",
        "{{ '%*s' % (huge, 'a') }}",
        "{{ '%99999999999s' | format('a') }}",
        "{{ '{:{}}'.format('a', huge) }}",
        "{{ [1] | tojson(indent=huge) }}",
        "{{ ([[1]] * 1000) | tojson(indent=1000) }}",
    ],
)
def test_text_is_bounded_before_it_is_made(source, monkeypatch):
    monkeypatch.setattr(render_budget, "MAX_CHARS", 100_000)
    render("")  # Its imports take memory too.
    tracemalloc.start()
    try:
        with pytest.raises(OverBudget, match="more than 100000 characters"):
            render(source)
        assert tracemalloc.get_traced_memory()[1] < 2_000_000
    finally:
        tracemalloc.stop()


def test_the_checks_change_no_result():
    from transformers.utils.chat_template_utils import _compile_jinja_template

    source = (
        "{% for i in range(99) | select('odd') if i % 7 %}{{ loop.length * i ** 2 }}{% endfor %}"
        "{{ '%s %05d' % ('a', huge) }}{{ '{} {x}'.format(huge, x='b') }}{{ 'a\nb' | indent(2) }}"
        "{{ {'é': [1, {}]} | tojson(indent=2, sort_keys=true) }}"
        "{{ {'items': 1}.items() | list }}{{ [{'a': 1}] | join(attribute='a') }}"
        "{{ '-'.join(['a', 'b']).replace('a', 'c') }}{{ none | map('trim') | list }}"
        "{% macro f(a) %}{{ a }}{{ caller() }}{% endmacro %}{% call f(a=[n]) %}{{ n }}{% endcall %}"
        "{% for x in [[[]]] recursive %}({{ loop(x) }}){% endfor %}"
        "{% generation %}{{ n }}{% endgeneration %}{% for c in text %}{% break %}{% endfor %}"
    )
    assert render(source) == _compile_jinja_template(source).render(NUMBERS | TEXTS)


@pytest.mark.parametrize("source", [ENDLESS, "{{ text }}"], ids=["slow", "long"])
def test_the_event_loop_hands_over_what_is_not_small(source):
    with pytest.raises(NeedsThread):
        on_event_loop(lambda: render(source))


def test_a_rendering_stops_when_its_caller_has_left():
    (left := threading.Event()).set()
    with pytest.raises(Stopped) as stopped, render_budget.until(left):
        render(ENDLESS)
    assert stopped.type is Stopped
