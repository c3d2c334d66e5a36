"""The events in the services' logs that `prefixgate up` reads, to tell its user of them."""

from enum import StrEnum


class LogEvent(StrEnum):
    # These have the fields `model` and `error`.
    CHAT_TEMPLATE_PROBLEM = "chat template problem"
    TEMPLATE_OPTION_UNUSED = "template option unused"
    PUBLIC_PREFIX_EMPTY = "public prefix is empty"
    VLLM_NOT_ON_LOOPBACK = "vLLM is not on loopback"
    SCHEMAS_REFUSED = "schemas are refused"
    # These have `error`.
    DATABASE_UNAVAILABLE = "database away"
    JOURNAL_FAILING = "journal failing"
    MODEL_NOT_SERVED = "model not served"
    # This has `model`.
    NO_CHAT_TEMPLATE = "no chat template"
