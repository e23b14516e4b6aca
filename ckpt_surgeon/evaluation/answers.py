"""What each model answers to a few prompts from the text, for a person to compare."""

from collections.abc import Sequence
from typing import Any

from ckpt_surgeon.errors import SurgeonError
from ckpt_surgeon.evaluation.prediction import AnyModel
from ckpt_surgeon.runtime.generation import Generator
from ckpt_surgeon.runtime.model import Model
from ckpt_surgeon.runtime.source import end_tokens, read_tokenizer
from ckpt_surgeon.runtime.windows import Windows, longest_window
from ckpt_surgeon.workers import ShareBar, scaled

_ANSWER_TOKENS = 96
_OPENING_TOKENS = 24  # of a plain document


class Answers:
    """Making this reads no weights, and refuses a model that would not fit in memory."""

    def __init__(self, models: Sequence[AnyModel], windows: Windows, count: int) -> None:
        self._prompts = _prompts(windows)[:count]
        length = max(map(len, self._prompts)) + _ANSWER_TOKENS
        self._generators = []
        for model in models:
            if not isinstance(model, Model):
                raise SurgeonError(f"{model.name} has a format that is not decoded here, so it cannot give `samples`.")
            own_length = min(length, longest_window(model.checkpoint) or length)
            purpose = f"Writing `samples` with {model.name}"
            self._generators.append(Generator(model, purpose, len(self._prompts), own_length))

    def write(self, bar: ShareBar) -> list[dict[str, Any]]:
        """For each prompt, the most likely answer of each model."""
        tokenizer = read_tokenizer(self._generators[0].model.checkpoint)
        samples: list[dict[str, Any]] = [
            {"prompt": tokenizer.decode(prompt, skip_special_tokens=True), "answers": []} for prompt in self._prompts
        ]
        with bar("Answering") as advance:
            for generator in self._generators:
                ends, share = end_tokens(generator.model.checkpoint, tokenizer), 0.5 / len(self._generators)
                with generator.loaded(scaled(advance, share)):
                    windows = generator.write(
                        [iter([each]) for each in self._prompts], (), None, scaled(advance, share)
                    )
                for sample, prompt, window in zip(samples, self._prompts, windows, strict=True):
                    answer = window[len(prompt) :][:_ANSWER_TOKENS].tolist()
                    length = next((index for index, token in enumerate(answer) if token in ends), len(answer))
                    text = tokenizer.decode(answer[:length])
                    sample["answers"].append({"source": generator.model.name, "text": text})
        return samples


def _prompts(windows: Windows) -> list[list[int]]:
    """First the chats, each up to its first reply. Then the openings of the other windows."""
    chats, others = [], []
    for number, window in enumerate(windows.tokens):
        scored = windows.scored[number].tolist() if windows.scored else [True]
        if scored[0]:
            others.append(window[: min(_OPENING_TOKENS, len(window) // 2)].tolist())
        elif True in scored:
            chats.append(window[: scored.index(True) + 1].tolist())
    return chats + others
