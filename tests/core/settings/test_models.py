"""The options that name a gateway's models, as flags, as variables, and for `up`."""

import pytest
import typer
from typer.testing import CliRunner

from prefixgate.internal.config.errors import ConfigError
from prefixgate.internal.settings.fields import DEFAULT_MODEL
from prefixgate.internal.settings.worker import ModelOptions
from prefixgate_cli.common.options import command
from prefixgate_cli.local.system import LocalOptions, _worker_settings
from prefixgate_cli.remote.generate import GenerateCommand

TWO = "--model org/a --model /models/b"


def parse(line, kind=LocalOptions, **variables):
    """Returns the options that a command line and its variables make, or raises ConfigError."""
    parsed = []

    def function(options: kind):
        parsed.append(options)

    app = typer.Typer()
    app.command()(command(function))
    env = {f"PREFIXGATE_{name.upper()}": value for name, value in variables.items()}
    result = CliRunner().invoke(app, line, env=env, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return parsed[0]


def each(field, line, **variables):
    return [getattr(model, field) for model in parse(line, **variables).served()]


def test_by_default_there_is_one_model_with_openais_defaults():
    [model] = parse("").served()
    assert (model.name, model.source, model.revision) == (DEFAULT_MODEL, DEFAULT_MODEL, None)
    assert (model.block_size, model.chat_template, model.sampling_defaults) == (16, None, "openai")


@pytest.mark.parametrize(
    ("line", "sizes"),
    [
        ("--block-size 8", [8, 8]),
        ("--block-size 8 --block-size 32", [8, 32]),
        ("--block-size '' --block-size 32", [16, 32]),
        ("--block-size /models/b=32", [16, 32]),
        ("--block-size big=32 --model-name /models/b=big", [16, 32]),
        ("--block-size org/a=4 --block-size 8", [4, 8]),
        ("--block-size org/a=4 --block-size org/a=2", [2, 16]),
    ],
)
def test_an_option_is_given_by_name_in_order_or_for_all(line, sizes):
    assert each("block_size", f"{TWO} {line}") == sizes


@pytest.mark.parametrize(
    ("line", "field", "value"),
    [
        ("--model m --block-size 8 --block-size 32", "block_size", 32),
        ("--model m --model-name x --model-name y", "name", "y"),
        ("--model m --revision v1 --revision v2", "revision", "v2"),
        ("--model m --model m --model-name x", "name", "x"),
        ("--model m --model-name lr=3", "name", "lr=3"),
        ("--model m --model-name ''", "name", "m"),
    ],
)
def test_a_command_for_one_model_means_what_it_did(line, field, value):
    assert each(field, line) == [value]


def test_a_variable_has_a_value_on_each_line_and_a_flag_replaces_it():
    folder = "/my models/a, b"
    assert each("source", "", model=folder) == [folder]
    assert each("source", "", model=f"\n{folder}\r\n  \norg/c\n") == [folder, "org/c"]
    assert each("source", "--model m", model="a\nb") == ["m"]
    assert each("source", "", model="", model_alias="", block_size="\n") == [DEFAULT_MODEL]
    assert each("revision", TWO, revision="/models/b=v2") == [None, "v2"]


def test_a_command_for_one_model_refuses_a_gateways_list():
    assert parse("", ModelOptions, model="/my models/a\n").model == "/my models/a"
    with pytest.raises(ConfigError, match="--model: this command takes one model, not 2"):
        parse("", ModelOptions, model="a\nb")


def test_stop_strings_are_still_split_at_spaces_and_a_checkpoint_is_not_asked_for():
    options = parse("Hi --api-key k", GenerateCommand, stop="one two", model="/models/b")
    assert (options.stop, options.model) == (["one", "two"], None)
    assert parse("Hi --api-key k", GenerateCommand, request_model="big").model == "big"


def test_a_name_may_hold_the_separators():
    line = "--model /runs/lr --model /runs/lr=3 --model-name llama:8b --model-name /runs/lr=3"
    assert each("block_size", f"{line} --block-size /runs/lr=3=8") == [16, 8]
    assert each("template_options", f"{line} --template-option llama:8b:a=b:c=d") == [
        {"a": "b:c=d"},
        {},
    ]


def test_two_revisions_of_one_model_are_told_apart_by_name():
    line = "--model m --model m --model-name old --model-name new --revision new=v2"
    assert each("revision", line) == [None, "v2"]
    assert each("block_size", f"{line} --block-size m=8") == [8, 8]


def test_an_alias_is_for_a_name_or_a_model_as_typed():
    line = f"{TWO} --model-name /models/b=big --model-alias x=big --model-alias y=/models/b"
    assert each("aliases", line) == [(), ("x", "y")]


def test_template_options_are_json_or_text_and_a_models_own_win():
    options = ["org/a:think=true", "think=false", "n=3", "date=26 Jul 2024", 'q="3"', "x=NaN", "e="]
    common = {"think": False, "n": 3, "date": "26 Jul 2024", "q": "3", "x": "NaN", "e": ""}
    assert each("template_options", TWO, template_option="\n".join(options)) == [
        common | {"think": True},
        common,
    ]


def test_up_runs_each_models_workers_and_they_all_share_the_machine():
    line = f"{TWO} --workers org/a=2 --kv-blocks 10 --kv-blocks 20 --dtype /models/b=bfloat16"
    workers = _worker_settings(parse(f"{line} --model-name /models/b=big --block-size big=8"))
    fields = ("model", "model_name", "block_size", "kv_blocks", "dtype", "colocated_devices")
    assert [[worker[field] for field in fields] for worker in workers] == [
        ["org/a", "org/a", 16, 10, "auto", "auto,auto,auto"],
        ["org/a", "org/a", 16, 10, "auto", "auto,auto,auto"],
        ["/models/b", "big", 8, 20, "bfloat16", "auto,auto,auto"],
    ]


def test_up_tells_each_worker_the_devices_of_all():
    workers = _worker_settings(parse(f"{TWO} --device org/a=cuda:0 --device /models/b=cuda:1"))
    assert [(each["device"], each["colocated_devices"]) for each in workers] == [
        ("cuda:0", "cuda:0,cuda:1"),
        ("cuda:1", "cuda:0,cuda:1"),
    ]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (f"{TWO} --model-name x", "--model-name x could mean any of the 2 models; write MODEL=x"),
        (f"{TWO} --revision v2", "--revision v2 could mean any of the 2 models"),
        (f"{TWO} --model-name x --model-name x", "two models would be served as 'x'"),
        (f"{TWO} --model org/a", "two models would be served as 'org/a'"),
        ("--model m --model m --revision 1 --revision 2", "two models would be served as 'm'"),
        (f"{TWO} --model c --workers 1 --workers 2", "--workers is given 2 times for 3 models"),
        (f"{TWO} --revision c=v2", "--revision: 'c' is not one of the models (org/a, /models/b)"),
        (f"{TWO} --block-size org/a=0", "--block-size for org/a: must be greater than or equal"),
        (f"{TWO} --decoder /models/b=x", "--decoder for /models/b: must be 'auto', 'native' or"),
        ("--workers 0", "--workers: must be greater than 0"),
        ("--block-size many", "--block-size: must be a valid integer"),
        ("--sampling-defaults vllm", "--sampling-defaults: must be 'openai' or 'model'"),
        ("--chat-template /no/such.jinja", "--chat-template: Path does not point to a file"),
        ("--model ''", "--model: must not be empty"),
        ("--model-alias x", "--model-alias: 'x' is not NAME=MODEL"),
        ("--model m --model-alias x=n", "--model-alias: 'n' is not one of the models (m)"),
        (f"{TWO} --model-alias org/a=/models/b", "'org/a' is already the name of a model"),
        (f"{TWO} --model-alias x=org/a --model-alias x=/models/b", "'x' is given for two models"),
        (
            "--model m --model m --model-name a --model-name b --model-alias x=m",
            "several models are 'm'",
        ),
        ("--template-option think", "'think' is not KEY=VALUE or MODEL:KEY=VALUE"),
        ("--template-option a-b=1", "'a-b=1' is not KEY=VALUE"),
        ("--model m --template-option n:a=1", "--template-option: 'n' is not one of the models"),
    ],
)
def test_a_bad_option_is_refused_by_name(line, message):
    with pytest.raises(ConfigError) as caught:
        parse(line)
    assert message in str(caught.value)
