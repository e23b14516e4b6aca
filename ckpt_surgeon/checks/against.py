"""What a fine-tune or a quantization lost or changed, judged by headers, small files and a few norms."""

import json
import re
from collections.abc import Iterator
from functools import cached_property
from typing import Any

from ckpt_surgeon.checkpoint import Checkpoint
from ckpt_surgeon.checks.arrangement import expert_layers, rearranged_finding
from ckpt_surgeon.checks.losses import TensorComparison
from ckpt_surgeon.checks.norms import shift_from_original
from ckpt_surgeon.checks.other_kinds import is_adapter
from ckpt_surgeon.checks.twins import Twins, depth_of, turned_back
from ckpt_surgeon.checks.vision import vision_modules
from ckpt_surgeon.core import roles
from ckpt_surgeon.core.catalogue import RESTORE
from ckpt_surgeon.core.config import count, expert_count
from ckpt_surgeon.core.finding import Finding, merged
from ckpt_surgeon.core.module import Module
from ckpt_surgeon.errors import SurgeonError
from ckpt_surgeon.folder import files, templates
from ckpt_surgeon.folder.comparing import Difference, differences
from ckpt_surgeon.folder.templates import Template
from ckpt_surgeon.folder.tokenizer import (
    MAIN,
    PIPELINE,
    SETTINGS,
    VOCABULARY,
    Tokenizer,
    tokenizer_files,
    vocabulary_files,
)
from ckpt_surgeon.storage import manifest
from ckpt_surgeon.units import counted

# A finding of the comparison, and the one that says less about the same fault.
_SUPERSEDES = {
    "lost-mtp": "mtp-absent",
    "lost-vision": "vision-absent",
    "lost-processor": "processor-absent",
    "lost-tokenizer": "tokenizer-absent",
}
_TOKEN_KEY = re.compile(r"token_(ids?|index)$|suppress_tokens$")
# Code and settings, but not what describes the original's own weights.
_OTHER_FILE = re.compile(r"(?!.*(index|quant|provenance|params)|config\.json)[^/]*\.(py|json|jinja)")


def with_comparison(
    findings: list[Finding], checkpoint: Checkpoint, original: Checkpoint, values: bool = False
) -> list[Finding]:
    """The findings of `check`, together with those of the comparison. With `values`, it also samples weights."""
    if is_adapter(checkpoint):
        return findings
    comparison = Comparison(checkpoint, original)
    compared = list(comparison.findings())
    if all(finding.code != "experts-rearranged" for finding in findings):
        compared += comparison.expert_findings(values)
    if turned := tuple(m.name for m in turned_back(checkpoint, original, values) if m.role != roles.EXPERTS):
        compared.append(Finding("error", "tensor-shape", "the transpose of the original's", turned, RESTORE))
        findings = [f for f in findings if f.code != "tensor-shape" or not set(f.subjects) <= set(turned)]
    # A module that has an error already needs no second finding.
    named = {name for f in (*findings, *compared) if f.severity == "error" for name in f.subjects}
    has_wrong_names = any(finding.code == "surplus-prefix" for finding in findings)
    if not has_wrong_names:
        compared += [f for f in comparison.tensor_findings() if not named.issuperset(f.subjects)]
    superseded = {_SUPERSEDES.get(finding.code) for finding in compared}
    lost_stops = {token for f in compared if f.code == "lost-stop-token" for token in f.subjects}
    kept = [
        finding
        for finding in findings
        if finding.code not in superseded
        and not (finding.code == "stop-token-lost" and lost_stops >= {*finding.subjects})
    ]
    return merged([*kept, *compared])


class Comparison:
    def __init__(self, checkpoint: Checkpoint, original: Checkpoint) -> None:
        if not original.config:
            raise SurgeonError(f"{original.label} has no {original.base.config_name}, so it cannot be the original.")
        refusal = f"{checkpoint.label} was not made from {original.label}"
        sizes = checkpoint.hidden_size, original.hidden_size
        if all(sizes) and sizes[0] != sizes[1]:
            raise SurgeonError(f"{refusal}: their hidden sizes are {sizes[0]} and {sizes[1]}.")
        own, theirs = checkpoint.family, original.family
        if own and theirs and own != theirs:
            raise SurgeonError(f"{refusal}: the one is a {own.name} model, and the other a {theirs.name} model.")
        self.checkpoint, self.original = checkpoint, original
        self.own_tokenizer, self.original_tokenizer = Tokenizer(checkpoint), Tokenizer(original)
        self._absent = original.files.keys() - checkpoint.files.keys()
        self._builds = manifest.history(checkpoint.base.manifest)

    # What the manifest shows to have been removed on purpose is not lost.

    @cached_property
    def _dropped(self) -> set[str]:
        """The names and globs of the modules that `drop` passes removed."""
        listed = (step.get("modules") for step in manifest.passes_named("drop", self._builds))
        return {name for names in listed if isinstance(names, dict) for name in names}

    def _is_lost(self, own: list[Module], own_pass: str, word: str) -> bool:
        """Whether a part has no modules, although neither its own pass nor a `drop` of names with `word` ran."""
        was_dropped = manifest.passes_named(own_pass, self._builds) or any(word in name for name in self._dropped)
        return not (own or was_dropped or self.checkpoint.base.has_lost_files)

    def _was_removed(self, difference: Difference) -> bool:
        spellings = (difference.key, difference.key.removeprefix("text_config."))
        return any(
            json.dumps(spelling) in json.dumps(parameters.get("remove"))
            for parameters in manifest.parameters_of("set_config", self._builds)
            if parameters.get("file") == difference.file
            for spelling in spellings
        )

    # What is lost

    @property
    def lost_mtp_head(self) -> list[Module]:
        return self.original.mtp_modules if self._is_lost(self.checkpoint.mtp_modules, "drop_mtp", "mtp") else []

    @property
    def mtp_misfit(self) -> str | None:
        """Why the original's MTP head no longer fits."""
        checkpoint, original = self.checkpoint, self.original
        has_tables = any(module.role in (roles.EMBEDDING, roles.LM_HEAD) for module in original.mtp_modules)
        changes = {
            "number of layers": depth_of(checkpoint) != depth_of(original),
            "number of experts": expert_count(checkpoint.settings) != expert_count(original.settings),
            "vocabulary": has_tables and self.has_other_tokens,
        }
        return next((f"the {what} differs, as after pruning" for what, differs in changes.items() if differs), None)

    @property
    def lost_tower(self) -> list[Module]:
        is_lost = self._is_lost(vision_modules(self.checkpoint), "text_only", "vis")
        return vision_modules(self.original) if is_lost else []

    @cached_property
    def tensors(self) -> TensorComparison:
        return TensorComparison(self.checkpoint, self.original, self._dropped)

    @property
    def absent_files(self) -> list[str]:
        """The original's small files that are absent here, and that no other finding covers."""
        absent = self._absent - tokenizer_files(self.original)
        absent -= {files.GENERATION, *files.PROCESSOR_FILES, *(t.file for t in templates.templates_of(self.original))}
        return sorted(name for name in absent if _OTHER_FILE.fullmatch(name))

    @property
    def lost_code_files(self) -> list[str]:
        """The original's absent code. Any file of it may import another, so auto_map needs them all."""
        named = (files.settings(self.checkpoint, name) for name in (SETTINGS, *files.PROCESSOR_FILES))
        needs_code = any("auto_map" in settings for settings in (self.checkpoint.config, *named))
        return [name for name in self.absent_files if needs_code and name.endswith(".py")]

    @cached_property
    def has_renumbered_tokens(self) -> bool:
        own = self.own_tokenizer.ids
        return any(own.get(token, number) != number for token, number in self.original_tokenizer.ids.items())

    @property
    def has_other_tokens(self) -> bool:
        sizes = {count(model.settings, "vocab_size") for model in (self.checkpoint, self.original)}
        return len(sizes) > 1 or self.has_renumbered_tokens

    def in_own_ids(self, key: str, value: Any) -> Any:
        """A setting of the original, with the checkpoint's numbers for its tokens. None if one of them is gone."""
        if isinstance(value, dict):
            return {name: self.in_own_ids(name, setting) for name, setting in value.items()}
        if not _TOKEN_KEY.search(key) or not self.has_renumbered_tokens:
            return value
        if isinstance(value, list):
            return [number for item in value if (number := self.in_own_ids(key, item)) is not None]
        return self.own_tokenizer.ids.get(self.original_tokenizer.text_of(value) or "")

    @property
    def lost_processor_files(self) -> list[str]:
        if not vision_modules(self.checkpoint) and not self.lost_tower:
            return []
        # transformers 5 saves all three in one file.
        combined = files.settings(self.checkpoint, files.PROCESSOR)
        has_equal = {
            files.IMAGE_PROCESSOR: "image_processor" in combined,
            files.VIDEO_PROCESSOR: "video_processor" in combined,
            files.PROCESSOR: files.has_image_processor(self.checkpoint),
        }
        return [name for name in files.PROCESSOR_FILES if name in self._absent and not has_equal[name]]

    @property
    def lost_tokenizer_files(self) -> list[str]:
        absent = tokenizer_files(self.original) & self._absent
        if not vocabulary_files(self.checkpoint):
            return sorted(absent)
        # Beside a vocabulary of its own, the original's further files could undo the user's changes.
        wanted = {SETTINGS, MAIN} if MAIN in absent and self._has_original_vocabulary else {SETTINGS}
        return sorted(absent & wanted)

    @property
    def _has_original_vocabulary(self) -> bool:
        if not self.own_tokenizer.ids.items() <= self.original_tokenizer.ids.items():
            return False
        # The ids in other files than vocab.json, such as SentencePiece's, are not read.
        own_files = vocabulary_files(self.checkpoint)
        return VOCABULARY in own_files or all(
            files.read(self.checkpoint, name) == files.read(self.original, name) for name in own_files
        )

    @property
    def has_lost_generation_config(self) -> bool:
        return files.GENERATION in self._absent

    @property
    def lost_templates(self) -> list[Template]:
        own_names = {template.name for template in templates.templates_of(self.checkpoint)}
        return [template for name, template in templates.in_use(self.original).items() if name not in own_names]

    @property
    def unplaced_image_token(self) -> str | None:
        """The token that the original's template writes for an image, if the checkpoint's own template never does."""
        own, theirs = templates.default_template(self.checkpoint), templates.default_template(self.original)
        number = self.original.config.get("image_token_id", self.original.config.get("image_token_index"))
        if not own or not theirs or own.text == theirs.text or not isinstance(number, int):
            return None
        token = self.original_tokenizer.text_of(number)
        return token if token and token in theirs.text and token not in own.text else None

    @property
    def lost_stop_ids(self) -> list[int]:
        own, theirs = self.own_tokenizer, self.original_tokenizer
        lost = [n for n in self.in_own_ids("eos_token_id", theirs.engine_stops) if n not in own.engine_stops]
        lost += [n for n in self.in_own_ids("eos_token_id", theirs.generation_stops) if n not in own.generation_stops]
        # A token that was given another text no longer means the end.
        return [
            n for n in dict.fromkeys(lost) if self.has_renumbered_tokens or own.text_of(n) in (None, theirs.text_of(n))
        ]

    @cached_property
    def _differences(self) -> list[Difference]:
        return list(differences(self.checkpoint, self.original))

    @property
    def lost_settings(self) -> list[Difference]:
        lost = (found for found in self._differences if found.is_lost and not self._was_removed(found))
        own = (found._replace(original=self.in_own_ids(found.path[-1], found.original)) for found in lost)
        return [found for found in own if found.original is not None]

    # Findings

    def findings(self) -> Iterator[Finding]:
        if head := self.lost_mtp_head:
            misfit = self.mtp_misfit
            text = _loss_in_words("MTP head", head) + (f". It would not fit: {misfit}" if misfit else "")
            # If it would not fit, all that can be mended is a config that still declares it.
            can_be_mended = not misfit or self.checkpoint.with_true_mtp_key() is not self.checkpoint
            yield Finding("warning", "lost-mtp", text) if can_be_mended else Finding("note", "changed", text)
        if tower := self.lost_tower:
            yield Finding("warning", "lost-vision", _loss_in_words("vision tower", tower))
        yield from self._file_findings()
        yield from self._token_findings()
        for lost in self.lost_settings:
            yield Finding("warning", "lost-setting", f"in the original's {lost.file}, and absent here", (lost.key,))
        for changed in self._differences:
            if changed.is_added:
                yield Finding("note", "changed", f"in {changed.file}, and not in the original's", (changed.key[:200],))
            elif not changed.is_lost:
                values = f"{json.dumps(changed.own):.80}, and {json.dumps(changed.original):.80} in the original"
                yield Finding("note", "changed", f"{changed.key:.200} is {values}", (changed.file,))

    def tensor_findings(self) -> Iterator[Finding]:
        yield from self.tensors.findings()
        if shift := shift_from_original(self.tensors.pairs, self.original):
            text = f"norms that are 1 too {'high' if shift.amount > 0 else 'low'}, compared with the original's"
            for norm in shift.norms:
                yield Finding("error", "norms-shifted", text, (norm.name,), RESTORE)

    def expert_findings(self, values: bool) -> Iterator[Finding]:
        twins = Twins(self.checkpoint, self.original)
        for experts, are_right in expert_layers(self.checkpoint, self.original):
            reading = experts.reading_by_original(twins) if are_right and values else None
            if reading and reading != experts.usual_reading:
                yield rearranged_finding(experts, reading)._replace(fix=RESTORE)
            elif not are_right and not self.checkpoint.family:
                # Loaders may take several layouts of an architecture, and only the original's is known to work.
                yield rearranged_finding(experts)._replace(severity="warning", fix=RESTORE)

    def _file_findings(self) -> Iterator[Finding]:
        for name in self.absent_files:
            if name in self.lost_code_files:
                yield Finding("warning", "lost-file", "the original's code, which auto_map needs, is lost", (name,))
            else:
                yield Finding("note", "changed", "a file of the original, and absent here", (name,))
        for name in self.lost_processor_files:
            yield Finding("warning", "lost-processor", "the original's processor settings are lost", (name,))
        for name in self.lost_tokenizer_files:
            yield Finding("warning", "lost-tokenizer", "part of the original's tokenizer, and absent here", (name,))
        if self.has_lost_generation_config:
            text = "the original's stop tokens and sampling defaults are lost with this file"
            yield Finding("warning", "lost-setting", text, (files.GENERATION,))
        for template in self.lost_templates:
            yield Finding("warning", "lost-template", f"{template.title} of the original is lost", (template.file,))
        theirs = templates.in_use(self.original)
        for name, template in templates.in_use(self.checkpoint).items():
            if name in theirs and template.text.strip() != theirs[name].text.strip():
                yield Finding("note", "changed", f"{template.title} differs from the original's", (template.file,))
        if vision_modules(self.checkpoint) and (token := self.unplaced_image_token):
            yield Finding("note", "changed", f"The chat template has no {token:.100}, so chats cannot hold images")

    def _token_findings(self) -> Iterator[Finding]:
        own, theirs = self.own_tokenizer, self.original_tokenizer
        if not self.has_lost_generation_config:
            for number in self.lost_stop_ids:
                text = "a stop token of the original (eos_token_id), and no longer one here"
                if number in own.engine_stops:
                    text += " for transformers' generate, although vLLM still stops there"
                token = own.text_of(number) or theirs.text_of(number) or f"id {number}"
                yield Finding("warning", "lost-stop-token", text, (token,))
        if not vocabulary_files(self.checkpoint) or not own.ids or not theirs.ids:
            return
        if added := [token[:100] for token in own.ids if token not in theirs.ids]:
            yield Finding("note", "changed", "added to the original's tokenizer", tuple(added))
        # People rename reserved tokens on purpose, so an id that is still in use is not lost.
        used_ids = set(own.ids.values())
        moved = [token for token, number in theirs.ids.items() if own.ids.get(token, number) != number]
        gone = [token for token, number in theirs.ids.items() if token not in own.ids and number not in used_ids]
        if (moved or gone) and not self.lost_tokenizer_files:
            text = "in the original's tokenizer, and absent or under another id here"
            yield Finding("warning", "lost-token", text, tuple(token[:100] for token in moved + gone))
        if own.main.model.vocab and theirs.main.model.vocab:
            for stage in PIPELINE:
                if getattr(own.main, stage) != getattr(theirs.main, stage):
                    yield Finding("note", "changed", f"its {stage} differs from the original's", (MAIN,))


def _loss_in_words(what: str, modules: list[Module]) -> str:
    return f"The original's {what} is lost: {counted(len(modules), 'module')}, such as {modules[0].name}"
