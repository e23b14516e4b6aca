"""A tied LM head and its embedding, while an adapter is merged."""

from ckpt_surgeon.adapters.placing import Merger
from ckpt_surgeon.checkpoint import Checkpoint
from ckpt_surgeon.checks.tied_head import have_same_values
from ckpt_surgeon.core import roles
from ckpt_surgeon.core.config import untied
from ckpt_surgeon.core.finding import Remark
from ckpt_surgeon.core.module import Module
from ckpt_surgeon.families.naming import locate
from ckpt_surgeon.folder import adapter
from ckpt_surgeon.folder.adapter import Entry, Tensors


class Tying:
    """Training can part a tied LM head from the embedding. The result then stores both, as they were in training."""

    def __init__(self, merger: Merger, whole: Tensors, factors: Tensors) -> None:
        """Gives the merger a head of its own, until `settle`."""
        self.merger, self.base, self.settings = merger, merger.base, merger.settings
        self.embedding = self.base.embedding if self.base.is_tied else None
        self.head_name = self.base.lm_head.name if self.base.lm_head else "lm_head"
        if self.embedding and not self.base.lm_head:
            merger.put(self._as_head(self.embedding))
        self.has_saved_head = any(self._role(entry) == roles.HEAD for entry in whole)
        adapted_roles = {self._role(entry) for entry in factors if entry.kind != adapter.TOKEN_ROWS}
        self.stays_tied = adapted_roles.isdisjoint((roles.EMBEDDING, roles.HEAD))
        self._rows = {self._role(e): (e, rows) for e, rows in factors.items() if e.kind == adapter.TOKEN_ROWS}
        self.stays_tied = self.stays_tied and not self._has_own_rows()
        # PEFT can tie the two modules' factors, but each keeps DoRA magnitudes of its own.
        has_own_magnitudes = self.settings.stored.use_dora and not self.stays_tied
        self.is_tied_by_peft = (
            self.settings.stored.ensure_weight_tying and not has_own_magnitudes and not self._has_own_rows()
        )

    def _role(self, entry: Entry) -> str | None:
        module = None if "experts" in entry.module else self.merger.find(entry.module)
        return module.role if module else None

    def _has_own_rows(self) -> bool:
        """Whether rows of the head were trained that are not the embedding's."""
        if roles.HEAD not in self._rows or roles.EMBEDDING not in self._rows:
            return roles.HEAD in self._rows
        (head, head_rows), (embedding, rows) = self._rows[roles.HEAD], self._rows[roles.EMBEDDING]
        indices = self.settings.token_indices
        return indices(head.module) != indices(embedding.module) or not have_same_values(head_rows, rows)

    def shared_rows(self) -> Tensors:
        """The embedding's trained rows, for a tied head that has none. PEFT saves them only once."""
        if not self.embedding or roles.HEAD in self._rows or roles.EMBEDDING not in self._rows:
            return {}
        return {Entry(adapter.TOKEN_ROWS, self.head_name, "weight"): self._rows[roles.EMBEDDING][1]}

    def _as_head(self, embedding: Module) -> Module:
        return embedding._replace(name=self.head_name, place=locate(self.head_name))

    def after_replacing(self) -> None:
        merger = self.merger
        if not self.embedding:
            return
        embedding, head = merger.by_name[self.embedding.name], merger.by_name[self.head_name]
        if embedding is self.embedding and not self.has_saved_head:
            return
        # modules_to_save trains a copy, and leaves the head with the old weights. Resizing changes both.
        is_copy = any(embedding.name.endswith(name) for name in self.settings.stored.modules_to_save or ())
        if not self.has_saved_head and (not is_copy or embedding.shape != head.shape):
            merger.put(self._as_head(embedding))
        elif self.stays_tied:
            self.stays_tied = have_same_values(embedding.weight, head.weight)

    def settle(self) -> Checkpoint:
        """The base, with a config that says whether the two are still tied."""
        merger = self.merger
        if not self.embedding:
            return self.base
        if not self.stays_tied and not self.is_tied_by_peft:
            remark = Remark.note("The adapter parts the LM head from the embedding, so they are no longer tied.")
            return self.base.changed(config=untied(self.base.config)).with_remarks(remark)
        embedding = merger.by_name[self.embedding.name]
        if not self.base.lm_head:
            del merger.by_name[self.head_name]
        elif embedding is not self.embedding:
            merger.put(self._as_head(embedding))
        return self.base
