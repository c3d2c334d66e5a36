"""Tries every causal family of the installed transformers, on a tiny random checkpoint.

    python -m benchmarks.model.families [--record | FAMILY ...]

A family is right if its answers are within 1e-3 of one eager pass of transformers in float32: cold,
warm, at a branch, chunked, batched and preempted, with prompts longer than any window. A family
with a recurrent state must also be right after 4,096 tokens, with decays that last so long. The
command exits with 1 if any family is wrong.

families.json is the record of the results, from which docs/reference/families.md is made. It has
each family's reason for refusal, or null if the family is right.
"""

import argparse
import json
import sys
import tempfile
import warnings
from pathlib import Path

import structlog
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from prefixgate.internal.config.errors import ConfigError
from prefixgate_worker.model.torch_runner import TorchRunner
from tests.support.checkpoints import make_tiny
from tests.support.reference import Reference
from tests.worker.model.driver import largest_error, poisoned_runner, varied_requests
from tests.worker.model.served import answers_after, varied_answers

RECORD = Path(__file__).with_suffix(".json")
RIGHT, WRONG, REFUSED, UNTRIED = "Right", "WRONG", "Refused", "UNTRIED"
_LONG_TOKENS = 4096


def try_family(family: str) -> tuple[str, str]:
    """Returns a verdict, and the reason for any but RIGHT."""
    with tempfile.TemporaryDirectory() as name:
        try:
            folder = make_tiny(Path(name), family)
        except Exception as error:
            return UNTRIED, f"no tiny checkpoint could be made: {error!r}"
        try:
            runner = _load(folder)
        except ConfigError as error:
            return REFUSED, str(error).split("cannot be served: ")[-1]
        try:
            requests = [*varied_requests(runner), *varied_answers(runner)]
            errors = [largest_error(Reference(folder), requests)]
            if runner.state_shape.state_pages:
                errors.append(_error_after_a_long_prompt(Path(name) / "long", family))
        except Exception as failure:
            return WRONG, f"it loaded, and then raised {failure!r}"
    if wrong := [each for each in errors if not each <= 1e-3]:
        return WRONG, f"a log-probability is off by {wrong[0]:.2g}"
    return RIGHT, ""


def _load(folder: Path) -> TorchRunner:
    return poisoned_runner(folder, decoder="transformers", num_blocks=1024, threads=1)


def _error_after_a_long_prompt(folder: Path, family: str) -> float:
    make_tiny(folder, family, context_tokens=2 * _LONG_TOKENS)
    return largest_error(Reference(folder), answers_after(_load(folder), _LONG_TOKENS))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*", help="By default, all.")
    parser.add_argument("--record", action="store_true", help="Write the results to families.json.")
    options = parser.parse_args()
    if options.record and options.families:
        parser.error("--record tries every family, so name none")
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    structlog.configure(logger_factory=structlog.ReturnLoggerFactory())
    verdicts = {}
    for family in options.families or sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES):
        verdicts[family] = try_family(family)
        print(family, *verdicts[family], flush=True)
    if any(verdict in (WRONG, UNTRIED) for verdict, _ in verdicts.values()):
        sys.exit(1)
    if options.record:
        refusals = {family: reason or None for family, (_, reason) in verdicts.items()}
        record = {"transformers": transformers.__version__, "refusals": refusals}
        RECORD.write_text(json.dumps(record, indent=2) + "\n")


if __name__ == "__main__":
    main()
