"""Turns the tokens that a worker sends into the messages that a caller gets, for one answer."""

from prefixgate.internal.v1.worker_pb2 import RunResponse, Sampling
from prefixgate.v1 import gateway_pb2 as pb
from prefixgate_gateway.answer.form import AnswerForm
from prefixgate_gateway.answer.parser import AnswerParserFactory
from prefixgate_gateway.answer.stop_strings import StopStrings
from prefixgate_gateway.answer.text_stream import TextStream
from prefixgate_gateway.model.tokenizer import Tokenizer


class AnswerStream:
    """Decodes one answer's tokens, parses the text, and ends it at a stop string."""

    def __init__(
        self,
        request: pb.GenerateRequest,
        tokenizer: Tokenizer,
        parser_factory: AnswerParserFactory,
        sampling: Sampling,
        form: AnswerForm,
    ) -> None:
        self._parser = parser = parser_factory.create(form, has_grammar=bool(sampling.grammar))
        self._logprobs = request.logprobs
        self._stop_ids = frozenset(sampling.stop_token_ids)
        # A grammar ends the answer itself, and its worker caches the blocks before it says so.
        self._ends_at_call = form.one_call and not sampling.grammar
        self._has_stop_token = False
        self._tokens_until_may_stop = request.min_tokens + 1
        self._stops = StopStrings([*request.stop])
        self._text = TextStream(
            tokenizer,
            continues=not request.messages or request.continue_final_message,
            marker_ids=parser.marker_ids if parser else frozenset(),
        )
        self.may_end_early = bool(request.stop) or (self._ends_at_call and parser is not None)

    @property
    def stopped(self) -> bool:
        """Whether the gateway has ended the answer, which its worker does not know yet."""
        has_its_one_call = (
            self._ends_at_call and self._parser is not None and self._parser.has_max_calls
        )
        return self._stops.stopped or has_its_one_call

    def add(self, message: RunResponse, response: pb.GenerateResponse, start: int = 0) -> int:
        """Adds the worker's tokens from `start` on to `response`, and returns the next index.

        It returns early after a token that stops the answer, or that completes a call. A response
        cannot say that some of its text follows its call.
        """
        for i, token_id in enumerate(message.token_ids[start:], start):
            response.token_ids.append(token_id)
            if self._logprobs:
                response.logprobs.append(message.logprobs[i])
                response.top_logprobs.extend(message.top_logprobs[i : i + 1])
            self._tokens_until_may_stop -= 1
            self._has_stop_token = token_id in self._stop_ids
            if not self._has_stop_token:
                self._add_decoded(self._text.push(token_id), response)
            if self.stopped or response.tool_calls:
                return i + 1
        return len(message.token_ids)

    def finish(self, response: pb.GenerateResponse) -> None:
        """Adds the text that was held back to `response`, and sets its finish reason."""
        if not self.stopped:
            self._add_decoded(self._text.finish(), response)
        if self._parser and not self.stopped:
            self._add_content(
                self._parser.finish(response, ended_by_model=self._has_stop_token), response
            )
        response.text += self._stops.finish()
        if not (self._has_stop_token or self.stopped):
            response.finish_reason = pb.FINISH_REASON_LENGTH
        elif self._parser and self._parser.num_calls:
            response.finish_reason = pb.FINISH_REASON_TOOL_CALLS
        else:
            response.finish_reason = pb.FINISH_REASON_STOP

    def _add_decoded(self, text: str, response: pb.GenerateResponse) -> None:
        if text:
            self._add_content(self._parser.push(text, response) if self._parser else text, response)

    def _add_content(self, text: str, response: pb.GenerateResponse) -> None:
        """Adds content to `response`, up to a stop string.

        Stop strings count only in content, so that none cuts reasoning or a call.
        """
        response.text += self._stops.push(text, may_stop=self._tokens_until_may_stop <= 0)
