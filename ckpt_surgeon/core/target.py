"""Where a checkpoint is to run: the engine, the GPU and the degree of tensor parallelism."""

import re
from typing import NamedTuple

from ckpt_surgeon.core.devices import DEVICES, GENERATIONS, SPARK, TYPICAL, Device
from ckpt_surgeon.errors import SurgeonError, suggestion

VLLM, SGLANG = "vllm", "sglang"
GPUS = GENERATIONS
GPU_NAMES = tuple(dict.fromkeys([*DEVICES, *GENERATIONS]))
MOST_RANKS = 1024
MOST_DRAFTS = 16  # in a decoding step
Version = tuple[int, ...]


class Target(NamedTuple):
    engine: str = VLLM
    version: Version | None = None  # None stands for the newest release that the rules know
    gpu: str | None = None  # the generation; None stands for any
    tp: int | None = None  # None stands for 1, which the user did not ask for
    device: Device | None = None  # None if the user named only a generation, or nothing

    @property
    def ranks(self) -> int:
        return self.tp or 1

    @property
    def timed_device(self) -> Device:
        """The device that speeds are predicted for: the one that is named, or one of its generation, or a Spark."""
        return self.device or DEVICES[TYPICAL[self.gpu or SPARK]]

    def updated(self, tp: int | None = None, gpu: str | None = None, engine: str | None = None) -> "Target":
        """The target with the settings that are given, as users spell them."""
        target = self
        if tp is not None:
            if type(tp) is not int or not 1 <= tp <= MOST_RANKS:
                raise SurgeonError(f"`tp` must be a whole number from 1 to {MOST_RANKS}, not {tp!r:.40}.")
            target = target._replace(tp=tp)
        if gpu is not None:
            name = _parse_gpu(str(gpu))
            device = DEVICES.get(name)
            target = target._replace(gpu=device.generation if device else name, device=device)
        if engine is not None:
            name, version = _parse_engine(str(engine))
            target = target._replace(engine=name, version=version)
        return target

    @property
    def settings(self) -> dict[str, int | str]:
        """What `updated` takes to make this target, without the defaults."""
        settings: dict[str, int | str] = {}
        if self.tp:
            settings["tp"] = self.tp
        if self.gpu:
            settings["gpu"] = self.device.name if self.device else self.gpu
        if self.version:
            settings["engine"] = f"{self.engine}@{version_text(self.version)}"
        elif self.engine != VLLM:
            settings["engine"] = self.engine
        return settings


ANY_TARGET = Target()


def version_text(version: Version) -> str:
    return ".".join(map(str, version))


def _parse_gpu(text: str) -> str:
    """The name in the table, also for spellings such as "RTX 4090"."""
    names = {name.replace("-", ""): name for name in GPU_NAMES}
    text = text.lower()[:40]
    if name := names.get(re.sub(r"[ _-]", "", text)):
        return name
    raise SurgeonError(
        f"'{text}' is no known kind of GPU.{suggestion(text, GPU_NAMES)} Choose a device from {', '.join(DEVICES)}, "
        f"or a generation from {', '.join(GENERATIONS)} with the card's size as `memory`."
    )


def _parse_engine(text: str) -> tuple[str, Version | None]:
    # A suffix such as rc1 or .post2 changes nothing that the rules depend on.
    match = re.fullmatch(
        rf"({VLLM}|{SGLANG})(?:@v?([0-9]{{1,4}}(?:\.[0-9]{{1,4}}){{1,2}})(?:[.+]?[a-z][\w.+]*)?)?", text.lower()
    )
    if not match:
        raise SurgeonError(f"'{text:.40}' is no engine. Give {VLLM} or {SGLANG}, or a release such as {VLLM}@0.31.")
    return match[1], tuple(map(int, match[2].split("."))) if match[2] else None
