"""Renders a request's messages, tools and reasoning fields as the text that the model reads."""

import sys
from collections.abc import Sequence
from datetime import datetime
from functools import partial
from typing import NamedTuple

from prefixgate.v1 import gateway_pb2 as pb
from prefixgate_gateway.model.chat_template import Rendering, TemplateError, Turn
from prefixgate_gateway.model.template_values import size_of
from prefixgate_gateway.model.tokenizer import Tokenizer
from prefixgate_gateway.prompt.encoding import common_length
from prefixgate_gateway.prompt.history import History, HistoryReader
from prefixgate_gateway.prompt.template_fit import fit_to_template
from prefixgate_gateway.request import validation
from prefixgate_gateway.request.json_fields import Json, load_object
from prefixgate_gateway.request.refusals import bad_field

_NO_PARAMETERS = {"type": "object", "properties": {}}
_CONTINUE_HERE = "\udc02"  # a lone surrogate, which no request can hold
_SAMPLE_CHAT = [Turn("user", "Why?")]
_BULKY = ("tools", "documents")  # variables that the sample chat does without
_MAX_CHARS_AFTER_OPENING = 64  # for the end of a thought that `text` may add


def uses_tools(request: pb.GenerateRequest | pb.WarmRequest) -> bool:
    return bool(request.tools) or any(message.tool_calls for message in request.messages)


def ignores_effort(effort: str, tokenizer: Tokenizer) -> bool:
    """Tells whether `effort` asks for thinking of a model that cannot think.

    That is no error, since some agents send an effort with every request.
    """
    return effort not in ("", "none") and not tokenizer.markup.can_think


class EarlierChat(NamedTuple):
    """What a chat leaves for a later one that has the same tools."""

    history: History = History()
    tools: Sequence[Json] = ()
    tools_bytes: int = 0
    rendering: Rendering | None = None


class Chat:
    """A request's chat as its template takes it. Raises Refusal for what the model cannot take.

    Every string of a caller enters the template here. The texts that it returns have a mark before
    each control token that is not the caller's, for the tokenizer's ChatEncoder.
    """

    def __init__(
        self,
        request: pb.GenerateRequest | pb.WarmRequest,
        tokenizer: Tokenizer,
        earlier: EarlierChat | None = None,
        num_shared: int = 0,
    ) -> None:
        """Reads the chat. `earlier` has its tools, and its first `num_shared` messages."""
        if not (earlier and tokenizer.template.can_resume):
            earlier = EarlierChat()
        self._rendering = earlier.rendering
        self._template = template = tokenizer.template
        self._markup = markup = tokenizer.markup
        self._traits = tokenizer.traits_with_tools if request.tools else tokenizer.traits
        if request.tools and not earlier.tools:
            validation.check_tools(request.tools)
        if markup.why_no_tools and template.exists and uses_tools(request):
            for i, message in enumerate(request.messages):  # A malformed call is named first.
                validation.check_message(i, message)
            raise bad_field(
                "tools",
                f": this model's chat template {markup.why_no_tools}; send no tools or tool "
                "calls, or have the operator give another template with --chat-template",
            )
        reader = HistoryReader(tokenizer, self._traits)
        self._history = reader.read(request.messages, earlier.history, num_shared)
        self.turns = [*self._history.turns]
        effort = request.reasoning_effort
        self.variables = self._thinking_variables(
            "" if ignores_effort(effort, tokenizer) else effort
        )
        if request.chat_template_kwargs:
            self.variables |= self._template_kwargs(request.chat_template_kwargs)
        self._tools, self._tools_bytes = earlier.tools, earlier.tools_bytes
        if request.tools and not self._tools:
            self._tools = [self._tool(i, tool) for i, tool in enumerate(request.tools)]
            self._tools_bytes = size_of(self._tools)
        if self._tools:
            self.variables["tools"] = self._tools

    def as_earlier(self, counted_text: str) -> tuple[EarlierChat, int]:
        """Returns what a later chat can reuse, and its bytes of memory beside `counted_text`."""
        num_bytes = self._history.num_bytes + self._tools_bytes
        num_bytes += size_of(self.variables, known={id(self._tools)})
        num_bytes += sum(sys.getsizeof(name) for _, name in self._history.speakers)
        if self._rendering:
            num_bytes += self._rendering.size_beside([counted_text, *self.variables.values()])
        earlier = EarlierChat(self._history, self._tools, self._tools_bytes, self._rendering)
        return earlier, num_bytes

    def text(self, request: pb.GenerateRequest) -> str:
        """Returns the chat's text, up to where the answer starts. Raises TemplateError."""
        if request.continue_final_message:
            return self._continued()
        opens = request.add_generation_prompt or not request.HasField("add_generation_prompt")
        text = self.render(self.turns, add_generation_prompt=opens)
        if request.reasoning_effort == "none" and (tags := self._markup.reasoning_tags):
            opening, closing = map(self._template.control.marked, tags)
            if text.rstrip().endswith(opening):  # The template has no switch, and always thinks.
                return f"{text}\n{closing}\n\n"
        return text

    def opening_in(self, text: str) -> str:
        """Returns the end of the chat's `text` that opens the answer, or nothing if there is none.

        A sample chat shows what the opening is, so that a long chat need not be rendered twice.
        """
        variables = {name: each for name, each in self.variables.items() if name not in _BULKY}
        render = partial(self._template.render_marked, _SAMPLE_CHAT, variables=variables)
        try:
            closed, opened = (render(add_generation_prompt=each).text for each in (False, True))
        except TemplateError:
            return ""
        opening = opened[common_length(closed, opened) :]
        start = text.rfind(opening, max(0, len(text) - len(opening) - _MAX_CHARS_AFTER_OPENING))
        return text[start:] if opening and start >= 0 else ""

    def render(
        self, turns: list[Turn], *, add_generation_prompt: bool, now: datetime | None = None
    ) -> str:
        """Renders these turns with the request's tools and variables. Raises TemplateError."""
        is_answered = add_generation_prompt or (
            bool(turns) and turns[-1].content.endswith(_CONTINUE_HERE)
        )
        self._rendering = self._template.render_marked(
            fit_to_template(turns, self._traits, is_answered=is_answered),
            add_generation_prompt=add_generation_prompt,
            now=now,
            variables=self.variables,
            earlier=self._rendering,
        )
        return self._rendering.text

    def _continued(self) -> str:
        """Returns the chat's text, cut at the end of the last message's content."""
        *earlier, last = self.turns
        turns = [*earlier, last._replace(content=last.content + _CONTINUE_HERE)]
        text = self.render(turns, add_generation_prompt=False)
        if _CONTINUE_HERE not in text:
            raise TemplateError("the chat template leaves out the message that is to be continued")
        return text[: text.rindex(_CONTINUE_HERE)].replace(_CONTINUE_HERE, "")

    def _tool(self, i: int, tool: pb.Tool) -> Json:
        """Returns a tool as templates take it.

        `strict` is left out, so changing it costs no hit.
        """
        function: Json = {"name": tool.name}
        if tool.description or not self._markup.supports_bare_tools:
            function["description"] = tool.description
        if tool.parameters:
            function["parameters"] = load_object(tool.parameters, ("tools", i, "parameters"))
        elif not self._markup.supports_bare_tools:
            function["parameters"] = _NO_PARAMETERS
        return {"type": "function", "function": function}

    def _thinking_variables(self, effort: str) -> Json:
        """Returns the variables with which published templates turn reasoning on or off."""
        if not effort:
            return {}
        thinks = effort != "none"
        variables: Json = {"enable_thinking": thinks, "thinking": thinks}
        if thinks or self._template.has_text('"none"') or self._template.has_text("'none'"):
            variables["reasoning_effort"] = effort
        return variables

    def _template_kwargs(self, text: str) -> Json:
        variables = load_object(text, ("chat_template_kwargs",))
        if clashes := sorted(variables.keys() & self._template.reserved_names):
            raise bad_field(
                "chat_template_kwargs",
                f"cannot set {clashes[0]}; it takes the template's own "
                "variables, such as enable_thinking",
            )
        if variables.get("documents") and not self._template.has_variable("documents"):
            raise bad_field(
                "chat_template_kwargs",
                "has documents, which this model's chat template leaves out; put them in a message",
            )
        return variables
