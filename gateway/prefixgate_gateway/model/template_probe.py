"""Tries a chat template on chats of our own, to say at start whether it defeats the cache."""

from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from os.path import commonprefix

from prefixgate_gateway.model.chat_template import (
    CLOCK,
    ChatTemplate,
    TemplateError,
    TooCostly,
    Turn,
)
from prefixgate_gateway.model.template_samples import NUM_EXCHANGES, SYSTEM, sample_chats
from prefixgate_gateway.model.template_traits import TemplateTraits

_NOW = datetime(2030, 1, 1, tzinfo=UTC)
_LATER = datetime(2031, 8, 14, 15, 31, 47, tzinfo=UTC)  # differs in every field


@dataclass(frozen=True)
class TemplateProblem:
    cause: str  # a metric's label
    message: str  # with the remedy


def probe(template: ChatTemplate, traits: TemplateTraits) -> list[TemplateProblem]:
    """Returns the template's problems: what makes it unusable, or makes chats miss the cache."""
    if not template.exists:
        return []
    if template.fault:
        return [_unusable(template.fault)]
    found, reason = [], ""
    # A template may refuse a system prompt, or make up a dated one where there is none.
    for opening in [SYSTEM], []:
        for num_exchanges in NUM_EXCHANGES, 0:  # It may refuse a second question too.
            try:
                found.append(_problems(template, opening, num_exchanges))
                break
            except TemplateError as error:
                reason = str(error)
    if not found:
        return [_unusable(f"ordinary chats fail, as {reason}")]
    problems = {problem.cause: problem for each in found for problem in each}
    if traits.max_messages is not None and "unusable" not in problems:
        problems.pop(_HISTORY_CHANGES.cause, None)
        return [*problems.values(), _drops_messages(traits.max_messages)]
    return [*problems.values()]


def resumes_rightly(template: ChatTemplate) -> bool:
    """Tells whether sample chats get the same text when they go on from their earlier turns."""
    for chat, variables in sample_chats(template.has_variable):
        render = partial(
            template.render_marked, add_generation_prompt=True, now=_NOW, variables=variables
        )
        try:
            if len(chat) > 2 and render(chat, earlier=render(chat[:-1])).text != render(chat).text:
                return False
        except TooCostly:
            break
        except TemplateError:
            continue
    return True


def _problems(template: ChatTemplate, opening: list[Turn], exchanges: int) -> list[TemplateProblem]:
    chat = _chat(opening, exchanges)
    text = template.render(chat, add_generation_prompt=True, now=_NOW)
    if chat[-1].content not in text:
        return [_unusable("the chat template leaves out the user's message")]
    # What follows the start of the newest message is computed anew in any case.
    history = text[: text.rindex(chat[-1].content)]
    problems = []
    if not template.render(chat, add_generation_prompt=True, now=_LATER).startswith(history):
        problems.append(_date())
    if exchanges:
        next_text = template.render(
            _chat(opening, exchanges + 1), add_generation_prompt=True, now=_NOW
        )
        shared = commonprefix([text, next_text])  # noqa: RUF071
        lost = [turn for turn in chat[:-1] if turn.content in text and turn.content not in shared]
        if SYSTEM in lost and text.find(SYSTEM.content) > text.find(chat[-2].content):
            problems.append(_SYSTEM_PROMPT_MOVES)
        elif lost and lost != [chat[-2]]:  # The latest answer alone costs little.
            problems.append(_HISTORY_CHANGES)
    return problems


def _chat(opening: list[Turn], num_exchanges: int) -> list[Turn]:
    chat = [*opening, Turn("user", "Question 0?")]
    for i in range(num_exchanges):
        chat += [Turn("assistant", f"Answer {i}."), Turn("user", f"Question {i + 1}?")]
    return chat


def _unusable(reason: str) -> TemplateProblem:
    return TemplateProblem("unusable", f"{reason}; give a working template with --chat-template")


def _drops_messages(max_messages: int) -> TemplateProblem:
    return TemplateProblem(
        "drops_messages",
        f"the chat template leaves out earlier turns, so chats of more than {max_messages} "
        "messages are refused; give a template that keeps them all with --chat-template",
    )


def _date() -> TemplateProblem:
    return TemplateProblem(
        "date",
        "the chat template prints the current date or time, so chats miss the cache whenever "
        "that changes (a date at midnight UTC); fix the date with "
        f"--template-option {CLOCK}={datetime.now(UTC).date()}",
    )


_SYSTEM_PROMPT_MOVES = TemplateProblem(
    "system_prompt_moves",
    "the chat template moves the system prompt into the last user turn, so it cannot be warmed or "
    "made public, and later turns compute it again; give a template that keeps it first with "
    "--chat-template",
)
_HISTORY_CHANGES = TemplateProblem(
    "history_changes",
    "the chat template renders earlier turns differently as a chat grows, so each turn computes "
    "them again; give a template that only appends with --chat-template",
)
