"""How vLLM's errors reach a caller."""

from prefixgate_worker.vllm.client import Refused
from prefixgate_worker.vllm.completion import refusal_for


def test_a_refusal_that_is_due_to_speculation_names_the_flag_and_tool_choice():
    said = "logit_bias is not supported with speculative decoding"
    refusal = str(refusal_for(Refused(400, said), "salt"))
    assert "--speculative-config" in refusal and 'tool_choice "none"' in refusal
    assert "--" not in str(refusal_for(Refused(400, "the prompt is too long"), "salt"))
