"""Measure a running server: time to first token, decode speed and draft acceptance."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timezone
from queue import SimpleQueue
from statistics import fmean
from threading import Thread
from typing import Any

from ckpt_surgeon.bench.runs import METRICS, Acceptance, Case, Result, Run, background, prompt
from ckpt_surgeon.bench.server import Rejected, Reply, Server
from ckpt_surgeon.errors import SurgeonError, suggestion

# An MTP head without its weights reaches about 0.5%. A working one stays far above this, even with long drafts.
LOW_ACCEPTANCE = 0.05
_RESERVED_FIELDS = ("model", "messages", "stream", "stream_options", "max_tokens", "max_completion_tokens", "n")
_STANDARD_FIELDS = {"stream": True, "stream_options": {"include_usage": True}, "temperature": 0}
_VLLM_FIELDS = {
    "stream_options": {"include_usage": True, "continuous_usage_stats": True},
    # A model that thinks first answers every kind of prompt in prose.
    "chat_template_kwargs": {"enable_thinking": False},
}


@dataclass(frozen=True)
class Workload:
    """What to measure, and how often. `extra` holds more fields for every request."""

    cases: Sequence[Case]
    max_tokens: int
    runs: int
    warmup: int
    extra: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for name in _RESERVED_FIELDS:
            if name in self.extra:
                raise SurgeonError(f"`extra` cannot set '{name}': the measurement depends on it.")

    @property
    def requests(self) -> int:
        return (self.warmup + self.runs) * sum(case.concurrency for case in self.cases)


def bench(
    server: Server,
    workload: Workload,
    model: str | None = None,
    label: str | None = None,
    advance: Callable[[int], object] = lambda requests: None,
) -> Run:
    """Warm up and measure each case in turn."""
    model, card = _choose_model(server, model)
    body, task_tokens = _accepted_fields(server, model, workload)
    deepest = max(case.depth for case in workload.cases)
    needed = task_tokens + deepest + workload.max_tokens
    limit = card.get("max_model_len")
    if isinstance(limit, int) and needed > limit:
        raise SurgeonError(
            f"The server takes {limit:,} tokens at most, but the prompt and the reply need about {needed:,}. "
            "Lower `depth` or `max_tokens`."
        )
    tokens_per_sentence = _tokens_per_sentence(server, body, task_tokens, deepest) if deepest else 1.0
    results = {}
    warnings: list[str] = []
    for case in workload.cases:
        sentences = round(case.depth / tokens_per_sentence)
        for _ in range(workload.warmup):
            _send_burst(server, body, case, sentences, advance)
        before = server.counters(model)
        bursts = [_send_burst(server, body, case, sentences, advance) for _ in range(workload.runs)]
        # Without a first reading, the second would count everything since the server started.
        counters = server.counters(model) - before if before else Counter()
        replies = [reply for burst in bursts for reply in burst]
        measured = [speeds(burst) for burst in bursts]
        results[case] = Result(
            samples={metric: [values[index] for values in measured] for index, metric in enumerate(METRICS)},
            prompt_tokens=round(fmean(reply.prompt_tokens for reply in replies)),
            completion_tokens=round(fmean(reply.tokens for reply in replies)),
            acceptance=_acceptance(counters),
        )
        warnings += _warnings(replies, counters, workload.max_tokens)
    rates = [result.acceptance.report()["rate"] for result in results.values() if result.acceptance]
    if low := [rate for rate in rates if rate < LOW_ACCEPTANCE]:
        warnings.append(
            f"Draft acceptance is near zero ({min(low):.1%}) in {len(low)} of {len(rates)} cases, so speculation only "
            "costs time there. The MTP head or drafter may be missing, unindexed or from another model: "
            "run 'ckpt-surgeon check' on the checkpoint."
        )
    return Run(
        url=server.url,
        model=model,
        label=label or str(card.get("root") or model),
        date=datetime.now(timezone.utc).isoformat(timespec="seconds"),
        max_tokens=workload.max_tokens,
        extra=workload.extra,
        results=results,
        warnings=list(dict.fromkeys(warnings)),
    )


def speeds(burst: Sequence[Reply]) -> tuple[float, float, float]:
    """The METRICS of requests that were sent together. The first chunk ends the prefill and is no part of decoding."""
    in_chunks = (reply for reply in burst if reply.last_chunk_at > reply.first_chunk_at)
    streamed = [reply for reply in in_chunks if reply.tokens > reply.tokens_in_first_chunk]
    if not streamed:
        raise SurgeonError(
            "A reply came in one piece, so it has no decode speed. Either a proxy buffers the stream, or the model "
            "stops at once. If it is the model, set `extra` to '{\"ignore_eos\": true}'."
        )
    time_to_first_token = fmean(reply.first_chunk_at - reply.sent_at for reply in burst)
    decoded_tokens = sum(reply.tokens - reply.tokens_in_first_chunk for reply in streamed)
    decode_seconds = sum(reply.last_chunk_at - reply.first_chunk_at for reply in streamed)
    total_tokens = sum(reply.tokens for reply in burst)
    total_seconds = max(reply.last_chunk_at for reply in burst) - min(reply.sent_at for reply in burst)
    return time_to_first_token, decoded_tokens / decode_seconds, total_tokens / total_seconds


def _choose_model(server: Server, name: str | None) -> tuple[str, dict[str, Any]]:
    """The name of the model to measure, and the server's description of it."""
    try:
        cards = server.models()
    except SurgeonError:
        if name is None:
            raise
        return name, {}  # A server need not list its models. If it is down, the next request says so.
    if name is None:
        # Several names with one root are aliases of one model.
        roots = {str(card.get("root") or key) for key, card in cards.items()}
        if len(roots) != 1:
            raise SurgeonError(f"Choose a model with `model`. The server lists: {', '.join(cards)[:300] or 'none'}.")
        name = next(iter(cards))
    elif cards and name not in cards:
        raise SurgeonError(f"The server has no model '{name}'.{suggestion(name, cards)}")
    return name, cards.get(name, {})


def _accepted_fields(server: Server, model: str, workload: Workload) -> tuple[dict[str, Any], int]:
    """The request fields that this server accepts, and the number of tokens in a prompt without background."""
    standard = {"model": model, "max_tokens": workload.max_tokens} | _STANDARD_FIELDS
    body = standard | _VLLM_FIELDS | workload.extra
    try:
        return body, _prompt_tokens(server, body, 0)
    except Rejected:
        body = standard | workload.extra
        return body, _prompt_tokens(server, body, 0)


def _prompt_tokens(server: Server, body: dict[str, Any], sentences: int) -> int:
    """The server's count of a prompt's tokens, from a request for a very short reply."""
    short = body | {"max_tokens": min(8, body["max_tokens"])}
    if "min_tokens" in short:
        short["min_tokens"] = 0
    return server.complete(_with_prompt(short, prompt("json", 0, sentences))).prompt_tokens


def _tokens_per_sentence(server: Server, body: dict[str, Any], task_tokens: int, depth: int) -> float:
    """The tokens in a sentence of background. The server counts them, in a sample shorter than `depth`."""
    sentences = min(256, 1 + depth // 80)
    background_tokens = _prompt_tokens(server, body, sentences) - task_tokens
    if background_tokens > 0:
        return background_tokens / sentences
    # The server does not count prompt tokens. English has about four characters to a token.
    return len(background(sentences)) / 4 / sentences


def _with_prompt(body: dict[str, Any], text: str) -> dict[str, Any]:
    return body | {"messages": [{"role": "user", "content": text}]}


def _send_burst(
    server: Server, body: dict[str, Any], case: Case, sentences: int, advance: Callable[[int], object]
) -> list[Reply]:
    """Send a case's requests at once, and wait for the replies.

    The threads are daemons. With an executor, Ctrl-C would have to wait until every reply had ended.
    """
    outcomes: SimpleQueue[Reply | Exception] = SimpleQueue()

    def stream(request: dict[str, Any]) -> None:
        try:
            outcomes.put(server.complete(request))
        except Exception as error:
            outcomes.put(error)

    requests = [_with_prompt(body, prompt(case.prompt, index, sentences)) for index in range(case.concurrency)]
    for request in requests:
        Thread(target=stream, args=(request,), daemon=True).start()
    replies = []
    for _ in requests:
        outcome = outcomes.get()
        if isinstance(outcome, Exception):
            raise outcome
        replies.append(outcome)
        advance(1)
    return replies


def _acceptance(counters: Counter[str]) -> Acceptance | None:
    if not counters["spec_decode_num_draft_tokens"]:
        return None
    by_position: list[int] = []
    while accepted := counters[f"spec_decode_num_accepted_tokens_per_pos@{len(by_position)}"]:
        by_position.append(accepted)
    return Acceptance(
        drafts=counters["spec_decode_num_drafts"],
        drafted=counters["spec_decode_num_draft_tokens"],
        accepted=counters["spec_decode_num_accepted_tokens"],
        accepted_by_position=by_position,
    )


def _warnings(replies: Sequence[Reply], counters: Counter[str], max_tokens: int) -> Iterator[str]:
    """Reasons to distrust a case's figures."""
    tokens = sum(reply.tokens for reply in replies)
    if counters["generation_tokens"] > 1.1 * tokens:
        yield "The server generated tokens for other clients too. Speed and acceptance include their load."
    if sum(reply.cached_tokens for reply in replies) > sum(reply.prompt_tokens for reply in replies) / 2:
        yield "Most prompt tokens came from the server's cache, so time to first token is too low."
    if tokens < len(replies) * max_tokens / 4:
        yield (
            "Replies ended before a quarter of `max_tokens`, so decode speed is measured on few tokens. "
            "To make vLLM continue, set `extra` to '{\"ignore_eos\": true}'."
        )
    if any(reply.reasoned for reply in replies):
        yield "The model reasoned before it answered. Those tokens count too, and are prose for every kind of prompt."
