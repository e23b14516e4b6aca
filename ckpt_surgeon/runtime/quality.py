"""Score candidates against a reference on a text, with one model in memory at a time."""

import gc
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import AbstractContextManager, closing, nullcontext
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryFile, gettempdir
from typing import IO, Any

import torch

from ckpt_surgeon.errors import SurgeonError
from ckpt_surgeon.runtime.loading import Source, blamed, choose_device
from ckpt_surgeon.runtime.predictions import Head, predict
from ckpt_surgeon.runtime.scores import PerToken, kl_against, perplexity, position_spans, scores
from ckpt_surgeon.units import counted

DEFAULT_CONTEXT = 512
BAND = 1 << 24  # logits at a time

Progress = Callable[[str, int], AbstractContextManager[Callable[[int], object]]]
# For each window: the tokens to predict, the hidden states before them, and the head.
Predictions = Generator[tuple[torch.Tensor, torch.Tensor, Head], None, None]


@dataclass(frozen=True)
class Settings:
    context: int | None = None
    max_tokens: int | None = None
    device: str = "auto"
    dtype: str | None = None
    weights_only: bool = False


def evaluate(
    reference: str,
    candidates: Sequence[str],
    text: Path,
    settings: Settings,
    progress: Progress = lambda label, total: nullcontext(lambda tokens: None),
) -> dict[str, Any]:
    """The report that `eval --json` prints. Whatever can be refused without weights is refused first."""
    content, device = _read(text), choose_device(settings.device)
    base, *others = map(Source.open, [reference, *candidates])
    for source in (base, *others):
        source.check_libraries(device)
    windows, available = _windows(base, others, content, settings)
    if not windows:
        raise SurgeonError(f"{text} has {counted(available, 'token')}, too few to predict one from another.")
    dtype = getattr(torch, settings.dtype) if settings.dtype else base.dtype

    def predictions(source: Source) -> Predictions:
        gc.collect()  # Hooks put the last model in reference cycles.
        torch.cuda.empty_cache()
        model = source.load(device, dtype, settings.weights_only)
        with progress(source.name, sum(map(len, windows))) as advance:
            for window in windows:
                yield window[1:], *predict(model, window)
                advance(len(window))

    with TemporaryFile() as store, torch.no_grad():
        with blamed(reference, "run it"), closing(predictions(base)) as predicted:
            recording = _Recording(reference, predicted, store)
        measured = []
        for source in others:
            with blamed(source.name, "run it"), closing(predictions(source)) as predicted:
                measured.append(recording.compare(source.name, predicted))

    spans = position_spans(recording.loss)
    rounded = [not settings.weights_only and _rounds_activations(source) for source in others]
    return {
        "tokens": sum(map(len, recording.loss)),
        "text_tokens": available,
        "windows": len(windows),
        "context": len(windows[0]),
        "dtype": str(dtype).removeprefix("torch."),
        "reference": {
            **_sizes(base),
            **perplexity(recording.loss),
            "by_position": [where | perplexity(recording.loss, span) for where, span in spans],
        },
        "candidates": [
            {
                **_sizes(others[index]),
                **scores(loss, recording.loss, kl, agreement),
                "kl_against_first": kl_against(kl, measured[0][1]) if index else None,
                "rounds_activations": rounded[index],
                "by_position": [where | scores(loss, recording.loss, kl, agreement, span) for where, span in spans],
            }
            for index, (loss, kl, agreement) in enumerate(measured)
        ],
        "warnings": list(_doubts(windows, settings, others, rounded)),
    }


class _Recording:
    """The reference's exact distributions: its head in memory, and its hidden states in a file."""

    def __init__(self, name: str, predictions: Predictions, store: IO[bytes]) -> None:
        self.loss: PerToken = []
        self._store = store
        for targets, hidden, head in predictions:
            self._rows = max(1, BAND // head.logits(hidden[:1]).shape[-1])
            bands = zip(torch.split(hidden, self._rows), torch.split(targets, self._rows), strict=True)
            loss = torch.cat([_loss(name, head.log_probabilities(band), wanted) for band, wanted in bands])
            self.loss.append(loss.float().cpu().numpy())
            try:
                store.write(hidden.cpu().contiguous().view(torch.uint8).numpy().data)
                store.flush()
            except OSError as error:
                raise SurgeonError(f"{gettempdir()}: {error.strerror}. Set TMPDIR, or lower --max-tokens.") from None
        head.release_model()
        self._head, self._width, self._dtype = head, hidden.shape[1], hidden.dtype

    def compare(self, name: str, predictions: Predictions) -> tuple[PerToken, PerToken, PerToken]:
        """A candidate's loss, KL from the reference and top-1 agreement."""
        self._store.seek(0)
        results: tuple[PerToken, PerToken, PerToken] = ([], [], [])
        for targets, hidden, head in predictions:
            bands = []
            for band, wanted in zip(torch.split(hidden, self._rows), torch.split(targets, self._rows), strict=True):
                log_q = head.log_probabilities(band)
                log_p = self._next(len(band)).to(log_q.device)
                agreement = log_p.argmax(-1) == log_q.argmax(-1)
                kl = (log_p - log_q).mul_(log_p.exp_()).sum(-1).clamp(min=0)
                bands.append(torch.stack([_loss(name, log_q, wanted), kl, agreement]))
            for result, values in zip(results, torch.cat(bands, 1).float().cpu().numpy(), strict=True):
                result.append(values)
        return results

    def _next(self, rows: int) -> torch.Tensor:
        stored = bytearray(self._store.read(rows * self._width * self._dtype.itemsize))
        return self._head.log_probabilities(torch.frombuffer(stored, dtype=self._dtype).view(rows, -1))


def _loss(name: str, log_probabilities: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    if not log_probabilities.sum().isfinite():
        raise SurgeonError(f"{name} computes NaN or infinity. Run 'ckpt-surgeon check --values' on it.")
    return -log_probabilities.gather(1, targets[:, None].to(log_probabilities.device))[:, 0]


def _read(text: Path) -> str:
    try:
        return text.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise SurgeonError(f"{text} is not UTF-8 text (byte {error.start:,}). Save it as UTF-8.") from None


def _sizes(source: Source) -> dict[str, Any]:
    return {"source": source.name, "bytes": source.nbytes, "bytes_per_token": source.bytes_per_token}


def _windows(base: Source, others: Sequence[Source], text: str, settings: Settings) -> tuple[list[torch.Tensor], int]:
    """The text in windows that do not overlap, and its length in tokens. All models must read it alike."""
    tokenizer = base.tokenizer()
    vocabulary, tokens = tokenizer.get_vocab(), _encode(tokenizer, text)
    for other in others:
        theirs = other.tokenizer()
        if differing := {token for token, _ in vocabulary.items() ^ theirs.get_vocab().items()}:
            difference = f"its tokenizer differs in {counted(len(differing), 'token')}, such as {min(differing)!r}"
        elif _encode(theirs, text) != tokens:
            difference = "its tokenizer splits the text differently"
        elif (size := other.text_config.vocab_size) != base.text_config.vocab_size:
            difference = f"its vocabulary size is {size:,}, not {base.text_config.vocab_size:,}"
        else:
            continue
        raise SurgeonError(f"{other.name} cannot be compared with {base.name}: {difference}.")
    limits = {source.name: getattr(source.text_config, "max_position_embeddings", None) for source in (base, *others)}
    context = settings.context or min(filter(None, [DEFAULT_CONTEXT, *limits.values()]))
    for name, limit in limits.items():
        if limit and context > limit:
            raise SurgeonError(f"{name} takes {limit:,} tokens at most. Lower --context.")
    # A model that was trained with a start token needs it in every window.
    start = [token for token in tokenizer("a")["input_ids"][:1] if token == tokenizer.bos_token_id]
    used, step = tokens[: settings.max_tokens], context - len(start)
    windows = [torch.tensor(start + used[at : at + step]) for at in range(0, len(used), step)]
    return [window for window in windows if len(window) > 1], len(tokens)


def _encode(tokenizer: Any, text: str) -> list[int]:
    return list(tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])


def _rounds_activations(source: Source) -> bool:
    groups = source.quantization.get("config_groups") or {}
    return any(isinstance(group, dict) and group.get("input_activations") for group in groups.values())


def _doubts(
    windows: Sequence[torch.Tensor], settings: Settings, others: Sequence[Source], rounded: Sequence[bool]
) -> Iterator[str]:
    if settings.context and len(windows[0]) < settings.context:
        yield f"The text fills only {len(windows[0]):,} of the {settings.context:,} tokens of --context."
    if len(windows) == 1:
        yield "One window gives no confidence intervals. Use more text, or a shorter --context."
    elif len(windows) < 10:
        yield f"Intervals from {len(windows)} windows are rough. Use more text, or a shorter --context."
    if any(rounded) and any(source.quantization.get("quant_method") == "fp8" for source in others):
        yield (
            "transformers rounds FP8 activations for compressed-tensors checkpoints only, which favours the other FP8 "
            "candidates. --weights-only compares like with like."
        )
