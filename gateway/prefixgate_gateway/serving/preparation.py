"""Checks a request, and makes of it what workers need: prompts, a sampling message and limits."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from prefixgate.internal.rpc.refusals import Refusal
from prefixgate.internal.runtime import tracing
from prefixgate.internal.v1.worker_pb2 import Sampling
from prefixgate.v1 import gateway_pb2 as pb
from prefixgate_gateway.answer.form import AnswerForm, answer_form
from prefixgate_gateway.answer.grammar import grammar_for, may_compile_schemas
from prefixgate_gateway.answer.sampling import add_constraints, sampling_for
from prefixgate_gateway.answer.schema_grammar import locate_tool
from prefixgate_gateway.prompt.builder import Input, inputs_of, is_long
from prefixgate_gateway.prompt.memory import PromptMemory, Recalled, TenantMemory
from prefixgate_gateway.prompt.prompt import Prompt
from prefixgate_gateway.request import inline, validation
from prefixgate_gateway.serving.served_model import ServedModel
from prefixgate_gateway.tenants.caller import Caller
from prefixgate_gateway.tenants.threads import InputThreads

Result = TypeVar("Result")


@dataclass(frozen=True, slots=True)
class PreparedRequest:
    request: pb.GenerateRequest
    model: ServedModel
    prompts: list[Prompt]  # one for each input
    max_tokens: list[int]  # likewise
    form: AnswerForm
    sampling: Sampling

    @property
    def num_input_tokens(self) -> int:
        """The inputs' tokens. Without the cache, every answer computes its input."""
        copies = (self.request.n or 1) if self.request.bypass_cache else 1
        return copies * sum(prompt.num_tokens for prompt in self.prompts)

    @property
    def num_distinct_tokens(self) -> int:
        """The same, without the blocks that an input shares with an earlier one."""
        if len(self.prompts) == 1:
            return self.num_input_tokens
        hashes = [each for prompt in self.prompts for each in prompt.hashes]
        num_repeated = len(hashes) - len(set(hashes))
        return self.num_input_tokens - num_repeated * self.model.prompts.block_size


class Preparer:
    """Prepares requests, long ones on their tenant's threads. Its methods raise Refusal."""

    def __init__(
        self, threads: InputThreads, memory: PromptMemory, *, clamps_max_tokens: bool
    ) -> None:
        self._memory = memory
        self._threads = threads
        self._clamps_max_tokens = clamps_max_tokens

    async def generation(
        self, caller: Caller, model: ServedModel, request: pb.GenerateRequest
    ) -> PreparedRequest:
        prompts, (form, sampling) = await self._prompts(
            caller, model, request, then=partial(_form_and_sampling, model, request)
        )
        most = caller.account.quota.max_output_tokens
        limits = [self._max_tokens(request, prompt, model, caller) for prompt in prompts]
        sampling.min_tokens = min(sampling.min_tokens, most or sampling.min_tokens)
        return PreparedRequest(request, model, prompts, limits, form, sampling)

    async def warm(self, caller: Caller, model: ServedModel, request: pb.WarmRequest) -> Prompt:
        [prompt], _ = await self._prompts(caller, model, request, then=lambda *_: None)
        validation.check_fits(prompt.num_tokens, 0, model.context_tokens())
        return prompt

    async def _prompts(
        self,
        caller: Caller,
        model: ServedModel,
        request: Input,
        then: Callable[[Prompt, TenantMemory], Result],
    ) -> tuple[list[Prompt], Result]:
        """Checks the request, and returns its prompts.

        It also returns what `then` makes of the first prompt, which runs on the same thread.
        """
        validation.check(request)
        if caller.account.quota.share_between_users:
            request.ClearField("user")
        job, long = caller.job, is_long(request) or may_compile_schemas(request)
        job.scope_id = model.prompts.scope_id(job.tenant, request)
        limit, public_prefixes = model.context_tokens(), model.fleet.public_prefixes
        memory = self._memory.of(job.tenant, caller.arrived)
        prepare = partial(
            model.prompts.prepare,
            job.tenant,
            shares_instructions=model.fleet.shares_instructions,
            finds_hints=model.fleet.uses_snapshots,
        )

        def tokenize() -> tuple[list[Prompt], Result]:
            prompts, token_chars = [], model.tokenizer.longest_token_chars
            for each in inputs_of(request):
                if long:
                    validation.check_could_fit(each, caller.input_bytes, limit, token_chars)
                prompts.append(prepare(each, public_prefixes, limit, memory))
            return prompts, then(prompts[0], memory)

        if long:
            caller.account.admit(0)  # A tenant that is over its rate is refused before the work.
        with tracing.span("tokenize"):
            return await self._threads.run(caller, tokenize, is_long=long, may_repeat=True)

    def _max_tokens(
        self, request: pb.GenerateRequest, prompt: Prompt, model: ServedModel, caller: Caller
    ) -> int:
        """Returns how long the answer may be."""
        context_tokens, most = model.context_tokens(), caller.account.quota.max_output_tokens
        room = max(1, context_tokens - prompt.num_tokens)
        max_tokens = request.max_tokens or room
        max_tokens = min(max_tokens, most or max_tokens)
        if self._clamps_max_tokens or caller.clamps_max_tokens:
            max_tokens = min(max_tokens, room)
        validation.check_fits(prompt.num_tokens, max_tokens, context_tokens)
        return max_tokens


def _form_and_sampling(
    model: ServedModel, request: pb.GenerateRequest, prompt: Prompt, memory: TenantMemory
) -> tuple[AnswerForm, Sampling]:
    tokenizer = model.tokenizer
    validation.check_token_ids(request, tokenizer.vocab_size)
    form = answer_form(request, tokenizer, prompt.tokens)
    sampling = sampling_for(request, tokenizer.eos_ids, model.sampling_defaults)
    has_schemas = may_compile_schemas(request)

    def write() -> str:
        if has_schemas:
            inline.spend()
        try:
            return grammar_for(request.response_format, form, tokenizer.markup, tokenizer.added_ids)
        except Refusal as refusal:
            locate_tool(refusal, request.tools)
            raise

    if has_schemas and prompt.uses_cache:  # An agent sends them in every turn.
        schemas = pb.GenerateRequest(tools=form.tools, response_format=request.response_format)
        source = schemas.SerializeToString(), form.reasoning, form.must_call, form.one_call
        recalled: Recalled[str] = memory.within(prompt.namespace_key).recall(b"grammar", [source])
        recalled.keep(grammar := recalled.value or write(), len(source[0]) + sys.getsizeof(grammar))
    else:
        grammar = write()
    return form, add_constraints(form, sampling, request, tokenizer, grammar)
