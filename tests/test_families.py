"""Every causal family of the installed transformers is right or refused, as its record says."""

import json

import pytest
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from benchmarks.model import families

pytestmark = pytest.mark.slow

IN_CI = ("llama", "granitemoehybrid", "minimax")  # two that are right, and one that is refused

RECORD = json.loads(families.RECORD.read_text())
REFUSALS = RECORD["refusals"]


def test_the_record_is_of_the_installed_release():
    assert RECORD["transformers"] == transformers.__version__
    assert REFUSALS.keys() == MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.keys()
    assert list(REFUSALS.values()).count(None) >= 158


@pytest.mark.parametrize(
    "family",
    [
        pytest.param(family, marks=[] if family in IN_CI else pytest.mark.long)
        for family in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    ],
)
def test_a_family_fares_as_recorded(family):
    reason = REFUSALS[family]
    expected = (families.REFUSED, reason) if reason else (families.RIGHT, "")
    assert families.try_family(family) == expected
