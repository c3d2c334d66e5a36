"""Which schemas are refused, and in what words."""

import contextlib

import psutil
import pytest

from prefixgate.internal.config.checkpoint import Checkpoint
from prefixgate_worker.grammars import trial
from prefixgate_worker.grammars.compiler import Compiler
from tests.support.models import twin
from tests.support.system import VOCAB
from tests.worker.grammars.helpers import RECORD, grammar_of


def compiler_of(folder):
    return contextlib.closing(Compiler(Checkpoint(folder), VOCAB, num_threads=1))


@pytest.fixture(scope="module")
def compiler(tiny_model):
    with compiler_of(tiny_model) as compiler:
        yield compiler


def wide(count):
    fields = {f"f{n}": {"type": "integer", "minimum": n, "maximum": 7 * n} for n in range(count)}
    return {"type": "object", "properties": fields, "required": [*fields]}


def chained(count):
    links = {
        f"d{n}": {"type": "array", "items": {"$ref": f"#/$defs/d{n + 1}"}} for n in range(count)
    }
    return {"$ref": "#/$defs/d0", "$defs": links | {f"d{count}": {"type": "null"}}}


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"type": "strin"}, "Invalid type: strin"),
        ({"properties": 3}, "properties must be an object"),
        ({"type": "array", "uniqueItems": True}, 'cannot be enforced: ["uniqueItems"]'),
        ({"type": "string", "format": "path"}, "Unknown format: path"),
        ({"type": "string", "pattern": "(a"}, "unclosed group"),
        ({"type": "string", "pattern": "(?=a)b"}, "look-around"),
        ({"type": "integer", "minimum": 5, "maximum": 1}, "greater than maximum"),
        ({"oneOf": [{"type": "number"}, {"type": "integer"}]}, "use anyOf"),
        ({"$ref": "#/$defs/gone"}, "'/$defs/gone' does not exist"),
        ({"$ref": "#"}, "nothing can match it"),
    ],
    ids=str,
)
def test_a_refusal_names_the_cause_and_repeats_no_more_of_the_schema(compiler, schema, cause):
    matcher, refusal, _ = compiler.compile(grammar_of(schema | {"description": "secret"}))
    assert matcher is None
    assert refusal.startswith("the schema is invalid or unsupported: ")
    assert cause in refusal
    assert "secret" not in refusal


@pytest.mark.slow  # On a busy machine, they wait for idle cores.
@pytest.mark.parametrize(
    ("make", "count", "cause"), [(wide, 20_000, "too large"), (chained, 12_000, "too deeply")]
)
def test_a_costly_schema_is_refused_and_the_next_compiles(compiler, make, count, cause):
    refusal = compiler.compile(grammar_of(make(count))).refusal
    assert refusal.startswith("the schema is too costly: ")
    assert cause in refusal
    assert compiler.compile(grammar_of(RECORD)).matcher


@pytest.mark.slow
def test_a_large_schema_compiles_and_its_trial_keeps_no_memory(tiny_model, monkeypatch):
    monkeypatch.setattr(trial, "MAX_SECONDS", 20)
    before = set(psutil.Process().children())
    with compiler_of(tiny_model) as compiler:
        assert compiler.compile(grammar_of(wide(5000))).matcher
        assert set(psutil.Process().children()) <= before
        refusal = compiler.compile(grammar_of(wide(12_000))).refusal
        assert "takes more than 128 MiB to compile" in refusal
        assert compiler.compile(grammar_of(RECORD)).matcher
        assert set(psutil.Process().children()) - before, "a small schema's trial is used again"


def test_compiling_is_stopped_at_its_time_limit_and_charged_in_full(tiny_model, monkeypatch):
    monkeypatch.setattr(trial, "MAX_SECONDS", 0.02)
    with compiler_of(tiny_model) as compiler:
        matcher, refusal, seconds = compiler.compile(grammar_of(wide(5000)))
    assert (matcher, seconds) == (None, 0.02)
    assert "takes more than 0.02 s to compile" in refusal


def test_a_tokenizer_that_cannot_be_read_refuses_schemas_and_no_more(tiny_model, tmp_path):
    folder = twin(tiny_model, tmp_path / "model")
    (folder / "tokenizer.json").write_text('{"model": {"vocab": {"a": 0}}}')
    with compiler_of(folder) as compiler:
        assert compiler.tokenizer() is None
        assert "this model's tokenizer" in compiler.compile(grammar_of(RECORD)).refusal
