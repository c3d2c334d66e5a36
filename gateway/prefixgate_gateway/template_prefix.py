"""Finds the part of a chat that stays the same when the chat goes on.

It is not the chat rendered alone. A template may close the text, treat its last turn specially,
or hold the system prompt back until a user's turn comes.
"""

import contextlib
from collections.abc import Sequence
from datetime import UTC, datetime

from prefixgate_gateway.chat_template import ChatMessage, ChatTemplate, TemplateError, Turn

_FOLLOWED_BY_USER = {"system", "developer", "assistant"}
# They differ from the first character, and in length: some templates count turns from the end.
_NEXT_TURN = [Turn("user", "Why?")]
_LATER_TURN = [Turn("user", "1 more."), Turn("assistant", "Yes."), Turn("user", "Go on.")]


def continuations(template: ChatTemplate, chat: Sequence[ChatMessage]) -> list[str]:
    """Returns texts whose common tokens are the chat's stable prefix. Raises TemplateError."""
    now = datetime.now(UTC)

    def first_accepted(*endings: list[Turn], for_answer: bool = True) -> list[str]:
        for ending in endings:
            with contextlib.suppress(TemplateError):
                return [template.render([*chat, *ending], for_answer=for_answer, now=now)]
        return []

    if chat[-1].role not in _FOLLOWED_BY_USER:  # It goes on with its answer.
        texts = first_accepted([], for_answer=False) + first_accepted([])
    elif (
        len(texts := first_accepted(_NEXT_TURN) + first_accepted(_LATER_TURN, _LATER_TURN[:1])) < 2
    ):
        texts = []
    else:
        # Where the chat alone starts both, the opening of a next turn is no part of it.
        texts += [
            alone
            for alone in first_accepted([], for_answer=False)
            if chat[-1].content.strip() in alone and all(text.startswith(alone) for text in texts)
        ]
    return texts or [template.render(chat, for_answer=False, now=now)]
