"""`prefixgate check`. tests/deploy runs it on the chart's values too."""

import subprocess
import sys

import pytest

from tests.support import cli
from tests.support.system import write_tenants

SERVICES = ["gateway", "cache-service", "worker"]


@pytest.fixture
def flags(tmp_path):
    """Returns a service's flags. Their model, store and servers do not exist."""
    write_tenants(tmp_path / "tenants.yaml", {"a": {}})
    common = [f"--tenants={tmp_path / 'tenants.yaml'}", f"--internal-token={'x' * 16}"]
    model, store = f"--model={tmp_path / 'model'}", f"--kv-store={tmp_path / 'store'}"
    own = {
        "gateway": [model, f"--secret={'y' * 16}", f"--database-url=sqlite:///{tmp_path}/llm.db"],
        "cache-service": [store, f"--redis-url=unix://{tmp_path}/redis.sock"],
        "worker": [model, store, "--device=cuda"],
    }
    return lambda service: ["check", service, *common, *own[service]]


@pytest.mark.parametrize("service", SERVICES)
def test_good_options_pass_with_nothing_running_and_nothing_is_written(flags, service, tmp_path):
    result = cli.run(*flags(service), "--strict")
    assert (result.returncode, result.stderr) == (0, "") and "valid" in result.stdout
    assert [path.name for path in tmp_path.iterdir()] == ["tenants.yaml"]


@pytest.mark.parametrize("service", SERVICES)
def test_a_bad_option_or_tenants_file_gets_the_services_message(flags, service, tmp_path):
    result = cli.run(*flags(service), PREFIXGATE_DRAIN_SECONDS="-1")
    assert result.returncode == 1 and "error: --drain-seconds: must be greater" in result.stderr
    (tmp_path / "tenants.yaml").write_text("tenants:\n  a: {}\n")
    result = cli.run(*flags(service))
    assert result.returncode == 1 and "line 2: tenants.a.keys: missing" in result.stderr


@pytest.mark.parametrize("service", SERVICES)
def test_a_tenants_secret_is_checked_by_its_form_alone(flags, service):
    result = cli.run(*flags(service), "--strict", PREFIXGATE_TENANTS_SECRET="llm/pg-tenants")
    assert (result.returncode, result.stderr) == (0, "")
    result = cli.run(*flags(service), "--tenants-secret=pg-tenants")
    assert result.returncode == 1 and "as NAMESPACE/NAME" in result.stderr


def test_an_unused_variable_is_a_warning_unless_the_check_is_strict(flags):
    problem = "a worker has no use for PREFIXGATE_KV_BLOCK\n"
    result = cli.run(*flags("worker"), PREFIXGATE_KV_BLOCK="9")
    assert (result.returncode, result.stderr) == (0, f"warning: {problem}")
    result = cli.run(*flags("worker"), "--strict", PREFIXGATE_KV_BLOCK="9")
    assert (result.returncode, result.stderr) == (1, f"error: {problem}")


def test_a_worker_in_front_of_vllm_takes_a_store_and_no_native_option(flags):
    command = [*flags("worker"), "--strict", "--vllm-url=127.0.0.1:8001"]
    assert "--device cannot be used with --vllm-url" in cli.run(*command).stderr
    command.remove("--device=cuda")
    variables = {"PREFIXGATE_KV_STORE_BUFFER_BYTES": "2GiB", "PREFIXGATE_PROTECTION_SECONDS": "9"}
    result = cli.run(*command, **variables)
    assert (result.returncode, result.stderr) == (0, "")


def test_a_worker_is_checked_without_the_workers_libraries(flags):
    script = "import sys; sys.modules.update(torch=None, prefixgate_worker=None); "
    script += "from prefixgate_cli.main import main; main()"
    assert b"valid" in subprocess.check_output([sys.executable, "-c", script, *flags("worker")])


PRICE = "{input: 1, output: 2}"
BUDGETED = "tenants:\n  a: {keys: [], plan: free}\nplans:\n  free: {monthly_budget: 5}\n"


@pytest.fixture
def check_gateway(flags, tmp_path):
    """Checks a gateway that serves `small`, also called `fast`, and `acme-tuned`."""

    def check_gateway(text, database=True):
        (tmp_path / "tenants.yaml").write_text(text)
        own = [f"--model={tmp_path / 'other'}", "--model-name=small", "--model-name=acme-tuned"]
        given = [each for each in flags("gateway") if database or "--database" not in each]
        result = cli.run(*given, *own, "--model-alias=fast=small")
        return result.returncode, " ".join(result.stderr.split())

    return check_gateway


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        (
            f"{BUDGETED}prices: {{fast: {PRICE}}}",
            "line 4: plans.free.monthly_budget: needs a price for acme-tuned, under `prices`",
        ),
        (
            f"tenants:\nprices:\n  small: {PRICE}\n  fast: {{input: 1, output: 3}}",
            "line 4: prices.fast: is a second price for the model small",
        ),
        *(
            (
                f"tenants:\nprivate_models:\n- {name}",
                f"line 3: private_models.0: '{name}' is not served, and 'acme-tuned' would stay",
            )
            for name in ("Acme_Tuned", "acme-tunde", "acme-tune", "acmetunedd")
        ),
    ],
)
def test_a_tenants_file_that_does_not_fit_the_models_is_refused(check_gateway, text, problem):
    status, error = check_gateway(text)
    assert status == 1 and f"tenants.yaml: {problem}" in error


def test_a_budget_needs_a_database_once_a_tenant_has_it(check_gateway):
    text = f"{BUDGETED}prices: {{fast: {PRICE}}}\nprivate_models: [acme-tuned]"
    assert check_gateway(text) == (0, "")
    assert check_gateway(text.replace(", plan: free", ""), database=False) == (0, "")
    status, error = check_gateway(text, database=False)
    assert status == 1 and "line 4: plans.free.monthly_budget: needs a database" in error


@pytest.mark.parametrize(
    ("name", "rest"), [("globex-tuned", ""), ("acme-tuned2", "plans: {p: {models: [acme-tuned2]}}")]
)
def test_a_model_can_be_private_before_it_is_served(check_gateway, name, rest):
    warning = f"warning: the tenants file names {name}, which is not served"
    assert check_gateway(f"tenants:\nprivate_models: [{name}]\n{rest}") == (0, warning)
