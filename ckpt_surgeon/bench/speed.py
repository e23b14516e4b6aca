"""Measure a running server: time to first token, decode speed and draft acceptance."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timezone
from itertools import count, takewhile
from queue import SimpleQueue
from statistics import fmean
from threading import Thread
from typing import Any

from ckpt_surgeon.bench.prompts import background, prompt
from ckpt_surgeon.bench.runs import METRICS, Acceptance, Case, Result, Run
from ckpt_surgeon.bench.server import Rejected, Reply, Server
from ckpt_surgeon.errors import SurgeonError, suggestion

# A head without its weights was seen at 0.5%; a working one stays far above this even with long drafts.
NEAR_ZERO = 0.05
_OWN_FIELDS = ("model", "messages", "stream", "stream_options", "max_tokens", "max_completion_tokens", "n")
_STANDARD = {"stream": True, "stream_options": {"include_usage": True}, "temperature": 0}
_EXTENSIONS = {
    "stream_options": {"include_usage": True, "continuous_usage_stats": True},
    # A model that thinks first answers every kind of prompt in prose.
    "chat_template_kwargs": {"enable_thinking": False},
}


@dataclass(frozen=True)
class Workload:
    """`extra` holds more fields for every request."""

    cases: Sequence[Case]
    max_tokens: int
    runs: int
    warmup: int
    extra: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for name in _OWN_FIELDS:
            if name in self.extra:
                raise SurgeonError(f"--extra cannot set '{name}': the measurement depends on it.")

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
    body, bare = _negotiate(server, model, workload)
    deepest = max(case.depth for case in workload.cases)
    needed, limit = bare + deepest + workload.max_tokens, card.get("max_model_len")
    if isinstance(limit, int) and needed > limit:
        raise SurgeonError(
            f"The server takes {limit:,} tokens, and prompt, depth and reply need about {needed:,}. "
            "Lower --depth or --max-tokens."
        )
    sentence_tokens = _sentence_tokens(server, body, bare, deepest) if deepest else 1.0
    results = {}
    warnings: list[str] = []
    for case in workload.cases:
        sentences = round(case.depth / sentence_tokens)
        for _ in range(workload.warmup):
            _burst(server, body, case, sentences, advance)
        before = server.counters(model)
        bursts = [_burst(server, body, case, sentences, advance) for _ in range(workload.runs)]
        # Without a first reading, the second would count the server's whole life.
        counted = server.counters(model) - before if before else Counter()
        replies = [reply for burst in bursts for reply in burst]
        results[case] = Result(
            samples=dict(zip(METRICS, map(list, zip(*map(speeds, bursts), strict=True)), strict=True)),
            prompt_tokens=round(fmean(reply.prompt_tokens for reply in replies)),
            completion_tokens=round(fmean(reply.tokens for reply in replies)),
            acceptance=_acceptance(counted),
        )
        warnings += _doubts(replies, counted, workload.max_tokens)
    rates = [result.acceptance.report()["rate"] for result in results.values() if result.acceptance]
    if low := [rate for rate in rates if rate < NEAR_ZERO]:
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
    streamed = [reply for reply in burst if reply.last > reply.first and reply.tokens > reply.tokens_in_first]
    if not streamed:
        raise SurgeonError(
            "A reply came in one piece, so it has no decode speed. Either a proxy buffers the stream, or the model "
            "stops at once: then add --extra '{\"ignore_eos\": true}'."
        )
    return (
        fmean(reply.first - reply.sent for reply in burst),
        sum(r.tokens - r.tokens_in_first for r in streamed) / sum(r.last - r.first for r in streamed),
        sum(r.tokens for r in burst) / (max(r.last for r in burst) - min(r.sent for r in burst)),
    )


def _choose_model(server: Server, name: str | None) -> tuple[str, dict[str, Any]]:
    try:
        cards = server.models()
    except SurgeonError:
        if name is None:
            raise
        return name, {}  # A server need not list its models. If it is down, the next request says so.
    if name is None:
        if len({str(card.get("root") or key) for key, card in cards.items()}) != 1:
            raise SurgeonError(f"Choose a model with --model. The server lists: {', '.join(cards)[:300] or 'none'}.")
        name = next(iter(cards))
    elif cards and name not in cards:
        raise SurgeonError(f"The server has no model '{name}'.{suggestion(name, cards)}")
    return name, cards.get(name, {})


def _negotiate(server: Server, model: str, workload: Workload) -> tuple[dict[str, Any], int]:
    """The request fields that this server accepts, and the length of a prompt without background."""
    standard = {"model": model, "max_tokens": workload.max_tokens} | _STANDARD
    body = standard | _EXTENSIONS | workload.extra
    try:
        return body, _prompt_tokens(server, body, 0)
    except Rejected:
        body = standard | workload.extra
        return body, _prompt_tokens(server, body, 0)


def _prompt_tokens(server: Server, body: dict[str, Any], sentences: int) -> int:
    short = {"max_tokens": min(8, body["max_tokens"])} | ({"min_tokens": 0} if "min_tokens" in body else {})
    return server.complete(_asking(body | short, prompt("json", 0, sentences))).prompt_tokens


def _sentence_tokens(server: Server, body: dict[str, Any], bare: int, depth: int) -> float:
    """Only the server knows its tokenizer, so it measures a sample that is safely shorter than `depth`."""
    sentences = min(256, 1 + depth // 80)
    grown = _prompt_tokens(server, body, sentences) - bare
    return (grown if grown > 0 else len(background(sentences)) / 4) / sentences


def _asking(body: dict[str, Any], text: str) -> dict[str, Any]:
    return body | {"messages": [{"role": "user", "content": text}]}


def _burst(
    server: Server, body: dict[str, Any], case: Case, sentences: int, advance: Callable[[int], object]
) -> list[Reply]:
    """Send a case's requests at once. An executor's threads would hold up Ctrl-C until every reply had ended."""
    outcomes: SimpleQueue[Reply | Exception] = SimpleQueue()

    def stream(request: dict[str, Any]) -> None:
        try:
            outcomes.put(server.complete(request))
        except Exception as error:
            outcomes.put(error)

    requests = [_asking(body, prompt(case.prompt, index, sentences)) for index in range(case.concurrency)]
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


def _acceptance(counted: Counter[str]) -> Acceptance | None:
    if not counted["spec_decode_num_draft_tokens"]:
        return None
    positions = (counted[f"spec_decode_num_accepted_tokens_per_pos@{position}"] for position in count())
    return Acceptance(
        drafts=counted["spec_decode_num_drafts"],
        drafted=counted["spec_decode_num_draft_tokens"],
        accepted=counted["spec_decode_num_accepted_tokens"],
        accepted_by_position=list(takewhile(bool, positions)),
    )


def _doubts(replies: Sequence[Reply], counted: Counter[str], max_tokens: int) -> Iterator[str]:
    """Reasons to distrust a case's figures."""
    tokens = sum(reply.tokens for reply in replies)
    if counted["generation_tokens"] > 1.1 * tokens:
        yield "The server generated tokens for other clients too. Speed and acceptance include their load."
    if sum(reply.cached_tokens for reply in replies) > sum(reply.prompt_tokens for reply in replies) / 2:
        yield "Most prompt tokens came from the server's cache, so time to first token is too low."
    if tokens < len(replies) * max_tokens / 4:
        yield (
            "Replies ended before a quarter of --max-tokens, so decode speed rests on few tokens. "
            "vLLM goes on with --extra '{\"ignore_eos\": true}'."
        )
    if any(reply.reasoned for reply in replies):
        yield "The model reasoned before it answered. Those tokens count too, and are prose for every kind of prompt."
