"""Loads a model's chat template, and renders chats with it."""

import contextlib
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import jinja2
import jinja2.nodes

from prefixgate.internal.config.checkpoint import Checkpoint
from prefixgate.internal.config.errors import ConfigError
from prefixgate.internal.config.text import decode
from prefixgate_gateway.model import template_samples, template_sandbox
from prefixgate_gateway.model.control_tokens import (
    BuiltTokens,
    ControlTokens,
    literal_strings,
    unmarked,
)
from prefixgate_gateway.model.loop_rewriting import may_change_its_input
from prefixgate_gateway.model.render_budget import Budget, OverBudget, Stopped
from prefixgate_gateway.model.template_loops import Trace
from prefixgate_gateway.model.template_samples import Turn
from prefixgate_gateway.model.template_values import num_identical, size_of
from prefixgate_gateway.request.inline import NeedsThread

__all__ = [
    "CLOCK",
    "ChatMessage",
    "ChatTemplate",
    "Rendering",
    "TemplateError",
    "TooCostly",
    "Turn",
]

CLOCK = "strftime_now"  # a template's only way to the date, and the option that fixes it

_MAX_QUOTED_CHARS = 500
_JSON_WITH_TEMPLATE = re.compile(r'\s*\{\s*".*chat_template"\s*:', re.DOTALL)
_TAG_ENDS = ("%}", "}}", "#}")
_PROCESSOR_FILES = ["chat_template.json", "processor_config.json"]
# What a request decides, and the arguments of `apply_chat_template` that pass for variables.
_RESERVED = {
    "messages",
    "tools",
    "documents",
    "add_generation_prompt",
    "continue_final_message",
    "conversation",
    "chat_template",
    "tokenize",
}


class ChatMessage(Protocol):
    @property
    def role(self) -> str: ...

    @property
    def content(self) -> str: ...


class _Program(NamedTuple):
    source: str
    template: jinja2.Template  # with marks on its control tokens, once ChatTemplate has set them
    names: set[str]  # of the variables and functions that it mentions
    strings: set[str]  # its literal text and strings
    may_change_its_input: bool


class Rendering(NamedTuple):
    """A chat's text, and what lets a later chat skip the turns that it shares with this one."""

    text: str  # with marks
    messages: Sequence[ChatMessage]
    dicts: list[dict[str, object]]  # the messages, as the template got them
    trace: Trace

    def size_beside(self, counted: Iterable[object]) -> int:
        """Returns the bytes that it takes, but for its messages and the `counted` objects."""
        counted = [*counted]
        num_bytes = size_of((self.text, self.trace.text), {*map(id, counted)})
        return num_bytes + self.trace.size_beside([*counted, *self.dicts])


class TemplateError(Exception):
    """The chat template is missing, or rejects the messages. The text may quote them."""


class TooCostly(TemplateError):
    """The chat template is over its budget for these messages."""


class ChatTemplate:
    """A model's chat template, compiled. Safe to call from several threads."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        tokenizer: Any,
        file: Path | None,
        options: Mapping[str, object],
    ) -> None:
        """Loads the template from `file`, or else from the checkpoint.

        `tokenizer` is transformers'. Raises ConfigError for a bad file or option. A fault in the
        checkpoint's own template only makes chats fail, since raw prompts need no template.
        """
        self._program: _Program | None = None
        self._for_tools: _Program | None = None  # Some checkpoints have a second one.
        self.fault = ""  # why the checkpoint's own template cannot run
        if file:
            self._program = _from_file(file)
        else:
            try:
                self._program, self._for_tools = _from_checkpoint(
                    checkpoint, tokenizer.chat_template
                )
            except TemplateError as error:
                self.fault = str(error)
        functions = self._program.template.globals.keys() - {CLOCK} if self._program else set()
        if clashes := sorted(options.keys() & (_RESERVED | functions)):
            raise ConfigError(f"--template-option cannot set {clashes[0]}: the name is reserved")
        # A request cannot set these. A special token is printed in each turn, however long it is.
        self.reserved_names = _RESERVED - {"documents"} | functions | {CLOCK}
        self.reserved_names |= tokenizer.special_tokens_map.keys()
        # Not an error, since one option may be given for several models.
        self.option_warnings = [
            f"--template-option {name}: the chat template has no such variable"
            for name in sorted(options.keys() - (self._program.names if self._program else set()))
        ]
        self._fixed_time = _parse_time(options[CLOCK]) if CLOCK in options else None
        self.strings = {text for each in self._programs() for text in each.strings}
        added = tokenizer.backend_tokenizer.get_added_tokens_decoder().values()
        self.control = ControlTokens(added, "\0".join(self.strings))
        self._variables = self.control.marked({**tokenizer.special_tokens_map, **options})
        self._mark_programs(built=())
        self._needs_content_parts = not self._prints_content(False) and self._prints_content(True)
        self._mark_built_tokens()
        # Whether a chat may reuse anything of an earlier one's. The probe may still find otherwise.
        self.can_resume = not any(each.may_change_its_input for each in self._programs())

    @property
    def exists(self) -> bool:
        return bool(self._program or self.fault)

    def sample_texts(self) -> list[str]:
        """Returns the sample chats that the template accepts, rendered with marks."""
        return [*map(self._built.resolve_marks, self._samples())]

    def has_variable(self, name: str) -> bool:
        return any(name in each.names for each in self._programs())

    def has_text(self, text: str) -> bool:
        return self._program is not None and text in self._program.source

    def render(
        self,
        messages: Iterable[ChatMessage],
        *,
        add_generation_prompt: bool,
        now: datetime | None = None,
        variables: Mapping[str, object] = {},
    ) -> str:
        """Returns the text as a person reads it. A prompt's tokens come from `render_marked`."""
        rendering = self.render_marked(
            [*messages], add_generation_prompt=add_generation_prompt, now=now, variables=variables
        )
        return unmarked(rendering.text)

    def render_marked(
        self,
        messages: Sequence[ChatMessage],
        *,
        add_generation_prompt: bool,
        now: datetime | None = None,
        variables: Mapping[str, object] = {},
        earlier: Rendering | None = None,
    ) -> Rendering:
        """Renders the text, with a mark before each control token of the template's own.

        The template adds BOS itself where the model wants one. A fixed date overrides `now`.
        `variables`, which may have `tools`, override the operator's options. `earlier` saves time
        as far as it has the same messages. It never changes the text, if `can_resume`.
        """
        chat, trace = [], None
        if earlier:
            chat, trace = earlier.dicts[: num_identical(messages, earlier.messages)], earlier.trace
        chat += [_as_dict(each, self._needs_content_parts) for each in messages[len(chat) :]]
        trace = self._run(chat, add_generation_prompt, now, variables, trace)
        return Rendering(self._built.resolve_marks(trace.text), messages, chat, trace)

    def _run(
        self,
        chat: list[dict[str, object]],
        add_generation_prompt: bool,
        now: datetime | None,
        variables: Mapping[str, object],
        earlier: Trace | None = None,
    ) -> Trace:
        program = self._for_tools if self._for_tools and "tools" in variables else self._program
        if not program:
            raise TemplateError(f"{self.fault or 'this model has no chat template'}; send a prompt")
        time = self._fixed_time or now or datetime.now(UTC)
        given = {"tools": None, "documents": None, **self._variables, **variables}
        given |= {"messages": chat, "add_generation_prompt": add_generation_prompt}
        given[CLOCK] = lambda format: time.strftime(format)
        try:
            return template_sandbox.render(program.template, given, Budget(len(chat)), earlier)
        except OverBudget as error:
            raise TooCostly(str(error)) from None
        except (Stopped, NeedsThread):
            raise
        except Exception as error:  # A template is a program, and can raise anything.
            reason = unmarked(str(error)[:_MAX_QUOTED_CHARS])
            raise TemplateError(f"the chat template rejects them: {reason}") from None

    def _programs(self) -> list[_Program]:
        return [each for each in (self._program, self._for_tools) if each]

    def _mark_programs(self, built: Collection[str]) -> None:
        def marked(program: _Program) -> _Program:
            tree = template_sandbox.parse(program.source)
            self.control.mark_template(tree)
            self._built.mark_template(tree)
            return program._replace(template=template_sandbox.compile_tree(tree))

        self._built = BuiltTokens(built)
        self._program = self._program and marked(self._program)
        self._for_tools = self._for_tools and marked(self._for_tools)

    def _mark_built_tokens(self) -> None:
        """Finds the tokens that the template builds from pieces, which its source does not show."""
        if not (built := self.control.without_mark(self._samples())):
            return
        self._mark_programs(built)
        self._built.learn(samples := self._samples())
        if lost := self.control.without_mark(map(self._built.resolve_marks, samples)):
            self._program = self._for_tools = None
            self.fault = f"the chat template builds {min(lost)} in a way that text could imitate"

    def _samples(self) -> list[str]:
        texts = []
        for turns, variables in template_samples.sample_chats(self.has_variable):
            chat = [_as_dict(turn, self._needs_content_parts) for turn in turns]
            for add_generation_prompt in True, False:
                try:
                    texts.append(self._run(chat, add_generation_prompt, None, variables).text)
                except TooCostly:
                    return texts
                except TemplateError:
                    continue
        return texts

    def _prints_content(self, parts: bool) -> bool:
        """Tells whether the template prints a message's content, as a list of parts or a string.

        Some multimodal templates read only a list of parts, and print nothing for a string.
        """
        question = Turn("user", "Is this printed?")
        try:
            return question.content in self._run([_as_dict(question, parts)], True, None, {}).text
        except TemplateError:
            return False


def _as_dict(message: ChatMessage, parts: bool) -> dict[str, object]:
    content = [{"type": "text", "text": message.content}] if parts else message.content
    details = message.details if isinstance(message, Turn) else {}
    return {"role": message.role, "content": content, **details}


def check_template_file(file: Path) -> None:
    """Raises ConfigError unless the file is a chat template that compiles."""
    _from_file(file)


def _from_file(file: Path) -> _Program:
    try:
        source = decode(file.read_bytes(), f"--chat-template: {file}")
        if _JSON_WITH_TEMPLATE.match(source):  # It may compile, and would print its escapes.
            raise ConfigError(f"--chat-template: {file} is JSON; give the template's own text")
        # Space that an editor left after the last tag would end every prompt.
        program = _compile(source.rstrip() if source.rstrip().endswith(_TAG_ENDS) else source)
    except OSError as error:
        raise ConfigError(f"--chat-template: cannot read {file}: {error.strerror}") from None
    except TemplateError as error:
        raise ConfigError(f"--chat-template: {file}: {error}") from None
    if "messages" not in program.names:
        raise ConfigError(f"--chat-template: {file} is not a Jinja template that reads `messages`")
    return program


def _from_checkpoint(
    checkpoint: Checkpoint, of_tokenizer: Any
) -> tuple[_Program | None, _Program | None]:
    """Returns the checkpoint's default template, and its template for tools.

    A multimodal checkpoint keeps them with its processor.
    """
    of_processor = (checkpoint.read_json(name).get("chat_template") for name in _PROCESSOR_FILES)
    source = of_tokenizer or next(filter(None, of_processor), None)
    if not source:
        return None, None
    for_tools = None
    if isinstance(source, list):
        source = {
            each.get("name"): each.get("template") for each in source if isinstance(each, dict)
        }
    if isinstance(source, dict):
        if "default" not in source:
            names = ", ".join(map(str, source))
            raise TemplateError(f"none of this model's chat templates ({names}) is the default")
        if isinstance(source.get("tool_use"), str):
            with contextlib.suppress(TemplateError):  # Chats without tools still work.
                for_tools = _compile(source["tool_use"])
        source = source["default"]
    if not isinstance(source, str):
        raise TemplateError("this model's chat template is not text")
    return _compile(source), for_tools


def _compile(source: str) -> _Program:
    try:
        tree = template_sandbox.parse(source)
        names = {name.name for name in tree.find_all(jinja2.nodes.Name)}
        strings = literal_strings(tree)
        may_change = may_change_its_input(tree)
        return _Program(source, template_sandbox.compile_tree(tree), names, strings, may_change)
    except jinja2.TemplateSyntaxError as error:
        raise TemplateError(
            f"the chat template is broken at line {error.lineno}: {error.message}"
        ) from None


def _parse_time(value: object) -> datetime:
    try:
        time = datetime.fromisoformat(str(value))
    except ValueError:
        raise ConfigError(
            f"--template-option {CLOCK}: {value!r} is not like 2026-01-31 or 2026-01-31T09:00"
        ) from None
    return time.astimezone(UTC) if time.tzinfo else time.replace(tzinfo=UTC)
