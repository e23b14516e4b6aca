"""A tolerant look at a source: what it really holds, and what is wrong with its files."""

import re
from functools import cached_property
from pathlib import PurePosixPath

from ckpt_surgeon import limits
from ckpt_surgeon.codecs.table import belongs, split_name
from ckpt_surgeon.core import roles
from ckpt_surgeon.core.codec import WEIGHT_PARTS
from ckpt_surgeon.core.config import Config, count, quantization_of, text_settings
from ckpt_surgeon.core.finding import Finding, Severity
from ckpt_surgeon.core.inventory import MANIFEST, Inventory, Shard, Source
from ckpt_surgeon.core.names import grouped, natural
from ckpt_surgeon.core.roles import Place
from ckpt_surgeon.core.tensor import Tensor
from ckpt_surgeon.dialects import modelopt
from ckpt_surgeon.dialects.assembly import COPIES
from ckpt_surgeon.errors import SurgeonError
from ckpt_surgeon.families.naming import locate_in
from ckpt_surgeon.families.table import family_of
from ckpt_surgeon.storage import jsonfile, manifest
from ckpt_surgeon.storage.jsonfile import TooLarge, Unreadable
from ckpt_surgeon.storage.read.header import read_shard
from ckpt_surgeon.workers import in_parallel

SUFFIX = ".safetensors"
_OTHER_WEIGHT_SETS = ("adapter", "consolidated", "optimizer")
_OUTSIDE = re.compile(r"^[/\\]|^\w+:|(^|[/\\])\.\.([/\\]|$)")
_NUMBERED = re.compile(r"(.*-)([0-9]{1,5})(-of-([0-9]{1,5})\.safetensors)")
_EXPERT = re.compile(r"(.*experts)\.([0-9]+\.\w+|gate_up_proj|down_proj)")


def scan(source: Source, only: str | None = None) -> Inventory:
    """Read the settings, index and headers. If `only` is given, it names the one weight file to look at."""
    names = [name for name in source.files if name.endswith(SUFFIX) and "/" not in name and name[0] != "."]
    has_model_set = "config.json" in source.files and any(not name.startswith("consolidated") for name in names)
    inventory = Inventory(source, native="params.json" in source.files and not has_model_set)
    scanner = _Scanner(inventory)
    scanner.read_settings()
    if only:
        scanner.take_all([only])
    elif (weight_map := scanner.read_index()) is not None:
        scanner.take_indexed(weight_map, names)
    elif names:
        scanner.take_without_index(names)
    elif inventory.index_name not in source.files:
        raise SurgeonError(f"{source.label} holds no {SUFFIX} file.{_hint(source)}")
    return inventory


def _hint(source: Source) -> str:
    """What the user may have meant by a source without weights."""
    if below := [name for name in source.files if name.endswith(SUFFIX)]:
        # A trainer numbers its checkpoints, and the last is the usual choice.
        return f" Did you mean its subfolder '{PurePosixPath(max(below, key=natural)).parent}'?"
    if any(name.startswith("refs/") for name in source.files):
        return " In the Hub cache, name a folder under snapshots/, or give the Hub id."
    if any(name.endswith((".bin", ".pt", ".pth", ".gguf")) for name in source.files):
        return " Pickled and GGUF weights are never opened; convert them to safetensors first."
    return ""


class Membership:
    """Decides whether a tensor that no index lists belongs to the model, by those that the inventory holds so far."""

    def __init__(self, inventory: Inventory) -> None:
        self.inventory, self.family = inventory, family_of(inventory.config)
        self._settings = text_settings(inventory.config)
        self._depth = count(self._settings, "num_hidden_layers")
        # Any layer past the trunk may be a trailing MTP head.
        self._first_mtp = self._depth if self._depth and self.family and self.family.trailing_mtp else None

    def place(self, name: str) -> Place:
        return locate_in(self.family, self._settings, split_name(name)[0], self._first_mtp, self.inventory.native)

    @cached_property
    def _prefixes(self) -> dict[object, str]:
        """The prefix of each place. Empty for an unknown family, which may have two stacks, each with a layer 0."""
        places = map(self.place, self.inventory.tensors if self.family else ())
        return {place.key: place.prefix for place in places if place.role != roles.UNKNOWN}

    @cached_property
    def _layers(self) -> set[int | None]:
        return {place.layer for place in map(self.place, self.inventory.tensors) if not place.mtp}

    def conflicts(self, name: str) -> bool:
        """Whether the model has this tensor already: as it is, in another format, or under another prefix."""
        (module, part), tensors = split_name(name), self.inventory.tensors
        if name in tensors:
            return True
        for main in WEIGHT_PARTS[:-1]:
            if part and (weight := tensors.get(f"{module}.{main}")):
                return not belongs(part, main, weight.dtype)
        if expert := _EXPERT.fullmatch(module):
            other_forms = ["down_proj"] if part else [f"0.down_proj.{main}" for main in WEIGHT_PARTS[:-1]]
            if any(f"{expert[1]}.{form}" in tensors for form in other_forms):
                return True
        place = self.place(name)
        return self._prefixes.get(place.key, place.prefix) != place.prefix

    def has_no_place(self, name: str) -> bool:
        """Whether an unlisted tensor in a listed file is left over, such as one of a layer that was pruned."""
        place = self.place(name)
        if self.conflicts(name):
            return True
        if not self.family or place.mtp:
            return False
        pruned = place.layer is not None and place.layer >= self._depth > 0 and place.layer not in self._layers
        return pruned or place.role == roles.UNKNOWN

    def wanted_from(self, shard: Shard) -> list[str]:
        """The tensors that belong to the model, in a file that the index does not list."""
        inventory, name = self.inventory, shard.file.name
        unseen = {tensor: self.place(tensor) for tensor in shard.tensors if not self.conflicts(tensor)}
        if len(unseen) < len(shard.tensors):
            # A file with an MTP head may repeat some of the trunk. Any other file that does is another export.
            head = [tensor for tensor, place in unseen.items() if place.mtp]
            whole_head = len(head) == sum(self.place(tensor).mtp for tensor in shard.tensors)
            return head if whole_head and name != f"{inventory.stem}.safetensors" else []
        listed = inventory.index["weight_map"] if inventory.index else {}
        if re.sub("[0-9]+", "", name) in {re.sub("[0-9]+", "", loaded) for loaded in inventory.loaded}:
            return list(unseen)  # the file differs from a listed one only in its number
        return [each for each, place in unseen.items() if each in listed or place.mtp or place.role != roles.UNKNOWN]


class _Scanner:
    def __init__(self, inventory: Inventory) -> None:
        self.inventory, self.files = inventory, inventory.source.files
        self.tensor_count = 0

    @cached_property
    def membership(self) -> Membership:
        return Membership(self.inventory)

    def report(self, severity: Severity, code: str, text: str, *subjects: str) -> None:
        """Record a finding, unless it has no subjects."""
        if subjects:
            self.inventory.findings.append(Finding(severity, code, text, subjects))

    def read_settings(self) -> None:
        inventory, name = self.inventory, self.inventory.config_name
        if name in self.files:
            inventory.config = self._settings(name, "error") or {}
        else:
            self.report("error", "config-missing", "is absent", name)
        for name in COPIES:
            is_only_config = name == modelopt.FILE and not quantization_of(inventory.config)
            if name in self.files and (copy := self._settings(name, "error" if is_only_config else "warning")):
                inventory.quantization_copies[name] = copy
        if MANIFEST in self.files:
            try:
                inventory.manifest = manifest.read(self.files[MANIFEST])
            except Unreadable as error:
                self.report("warning", "manifest-unreadable", str(error), MANIFEST)

    def _settings(self, name: str, severity: Severity) -> Config | None:
        try:
            data = jsonfile.content(self.files[name])
            settings = jsonfile.parse_settings(data)
        except Unreadable as error:
            code = "config-unreadable" if severity == "error" else "config-copies-disagree"
            self.report(severity, code, str(error), name)
            return None
        self._check_encoding(name, data, severity)
        return settings

    def _check_encoding(self, name: str, data: bytes, severity: Severity) -> None:
        if not jsonfile.is_plain_utf8(data):
            self.report(severity, "config-encoding", jsonfile.NOT_PLAIN, name)

    def read_index(self) -> dict[str, str] | None:
        name = self.inventory.index_name
        if name not in self.files:
            return None
        try:
            data = jsonfile.content(self.files[name], limits.INDEX_BYTES)
            if data.count(b",") > limits.TENSORS:
                raise TooLarge(f"lists more than the limit of {limits.TENSORS:,} tensors")
            index = jsonfile.parse(data)
            weight_map = index.get("weight_map")
            if not isinstance(weight_map, dict) or set(map(type, weight_map.values())) != {str}:
                raise Unreadable("has no weight_map from tensors to files")
        except Unreadable as error:
            self.report("error", "index-unreadable", str(error), name)
            return None
        self._check_encoding(name, data, "error")
        if not isinstance(index.get("metadata"), dict):
            self.report("error", "index-metadata", "has no metadata key", name)
        self.inventory.index = index
        return weight_map

    def _read_headers(
        self, names: list[str], severity: Severity = "error", code: str = "file-unreadable"
    ) -> dict[str, Shard]:
        source = self.inventory.source

        def attempt(name: str) -> Shard | Unreadable:
            try:
                shard = read_shard(self.files[name])
            except Unreadable as error:
                return error
            except PermissionError:
                return Unreadable("cannot be read: permission denied")
            self.tensor_count += len(shard.tensors)
            if self.tensor_count > limits.TENSORS:
                raise SurgeonError(f"{source.label} holds more than the limit of {limits.TENSORS:,} tensors.")
            return shard

        # Threads hide the network's latency. On a disk they would only wait for the interpreter's lock.
        results = list(map(attempt, names)) if source.path else in_parallel(lambda name, _: attempt(name), names, 8)
        for name, result in zip(names, results, strict=True):
            if isinstance(result, Unreadable):
                self.report(severity, code, str(result), name)
        return {name: result for name, result in zip(names, results, strict=True) if isinstance(result, Shard)}

    def take_all(self, names: list[str]) -> None:
        inventory = self.inventory
        inventory.loaded.update(names)
        for name, shard in self._read_headers(names).items():
            inventory.shards[name] = shard
            for tensor_name, tensor in shard.tensors.items():
                if inventory.tensors.setdefault(tensor_name, tensor) is not tensor:
                    inventory.duplicates.setdefault(tensor_name, []).append(tensor)
        text = "stored in two files, and no index says which counts"
        self.report("error", "duplicate-tensor", text, *inventory.duplicates)

    def take_without_index(self, names: list[str]) -> None:
        inventory, single = self.inventory, f"{self.inventory.stem}{SUFFIX}"
        own = [name for name in names if not self._is_other_set(name)] or names
        main = [single] if single in own else own
        numbered = [match.groups() for name in main if (match := _NUMBERED.fullmatch(name))]
        for head, tail, total in {(head, tail, total) for head, _, tail, total in numbered}:
            numbers = {int(number) for _, number, own_tail, _ in numbered if own_tail == tail}
            first = 0 if 0 in numbers else 1
            absent = (f"{head}{n:0{len(total)}}{tail}" for n in set(range(first, first + int(total))) - numbers)
            self.report("error", "file-missing", "absent from a numbered set", *absent)
        is_adapter = all(name.startswith("adapter_model") for name in main)
        if main != [single] and not is_adapter and inventory.index_name not in self.files:
            self.report("error", "index-missing", f"is absent, and there is no {single}", inventory.index_name)
        self.take_all(main)
        self._consider_unlisted([name for name in names if name not in main], indexed=False)

    def take_indexed(self, weight_map: dict[str, str], names: list[str]) -> None:
        inventory = self.inventory
        # Only files that the source lists are opened, so no entry of the index can reach outside the folder.
        file_names = {name: name.removeprefix("./") for name in set(weight_map.values())}
        listed = sorted(set(file_names.values()))
        inventory.loaded.update(listed)
        shards = self._read_headers([name for name in listed if name in self.files])
        inventory.shards.update(shards)

        misplaced: list[tuple[str, str, Tensor]] = []
        confirmed: dict[str, str] = {}
        for file_name, shard in shards.items():
            # The usual case, in which the index is right about the whole file, needs no loop over its tensors.
            if set(map(weight_map.get, shard.tensors)) == {file_name}:
                inventory.tensors.update(shard.tensors)
                confirmed.update(dict.fromkeys(shard.tensors, file_name))
                continue
            for name, tensor in shard.tensors.items():
                if file_names.get(weight_map.get(name, "")) == file_name:
                    inventory.tensors[name] = tensor
                else:
                    misplaced.append((file_name, name, tensor))
        for file_name, name, tensor in sorted(misplaced, key=lambda item: item[1] not in weight_map):
            self._consider_misplaced(file_name, name, tensor, name in weight_map)
        self._consider_unlisted([name for name in names if name not in listed], indexed=True)
        self._check_single_file()

        is_all_confirmed = len(confirmed) == len(weight_map)
        absent = [] if is_all_confirmed else [name for name in weight_map if name not in inventory.tensors]
        lost = grouped(absent, lambda name: file_names[weight_map[name]])
        for name in listed:
            if name in shards:
                self.report("error", "index-phantom", "in the index, but in no file", *lost.get(name, ()))
            elif name not in self.files:
                self._report_absent(name, lost.get(name, []))
        if inventory.index and is_all_confirmed:
            # This map is equal to the index's, but shares the headers' strings, which saves 200 bytes a tensor.
            inventory.index["weight_map"] = confirmed

    def _check_single_file(self) -> None:
        """Report any file beside model.safetensors but the MTP head's, since transformers reads no other."""
        shards, single = self.inventory.shards, f"model{SUFFIX}"
        hidden = (name for file, shard in shards.items() if file != single for name in shard.tensors)
        if single in shards and not all(self.membership.place(name).mtp for name in hidden):
            text = "holds part of the model, and transformers reads no other file"
            self.report("error", "stray-weights", text, single)

    def _report_absent(self, file_name: str, lost: list[str]) -> None:
        outside = bool(_OUTSIDE.search(file_name))
        text = f"named by the index, but {'outside the folder' if outside else 'absent'}"
        if all(map(self.membership.conflicts, lost)):
            self.report("error", "index-wrong-file", f"{text}; other files hold its modules", file_name)
        else:
            self.report("error", "index-outside" if outside else "file-missing", text, file_name)

    def _consider_misplaced(self, file_name: str, name: str, tensor: Tensor, is_listed: bool) -> None:
        inventory = self.inventory
        if name in inventory.tensors:
            inventory.duplicates.setdefault(name, []).append(tensor)
            self.report("error", "duplicate-tensor", f"stored a second time, in {file_name}", name)
        elif is_listed:
            inventory.tensors[name] = tensor
            self.report("error", "index-wrong-file", f"stored in {file_name}, while the index names another file", name)
        elif self.membership.has_no_place(name):
            inventory.left_out.setdefault(file_name, []).append(name)
            text = f"left in {file_name}, unlisted, from an earlier form of the model"
            self.report("error", "stale-tensor", text, name)
        else:
            inventory.tensors[name] = tensor
            self.report("warning", "index-unlisted-tensor", f"stored in {file_name}, but not in the index", name)

    def _is_other_set(self, name: str) -> bool:
        return not name.startswith("consolidated") if self.inventory.native else name.startswith(_OTHER_WEIGHT_SETS)

    def _consider_unlisted(self, names: list[str], indexed: bool) -> None:
        inventory, single = self.inventory, f"{self.inventory.stem}{SUFFIX}"
        others = [name for name in names if self._is_other_set(name)]
        self.report("note", "other-weights", "a separate set of weights, which is not examined", *others)
        inventory.left_out.update({name: [] for name in others})
        # model.safetensors may be a whole second model. It comes last, so that a separate file with the head wins.
        for name in sorted(set(names) - set(others), key=lambda name: (name == single, name)):
            # transformers prefers a lone model.safetensors to the index, and without an index vLLM reads every file.
            severity: Severity = "error" if name == single or not indexed else "warning"
            shard = self._read_headers([name], severity, "stray-weights" if indexed else "file-unreadable").get(name)
            wanted = self.membership.wanted_from(shard) if shard else []
            if shard and wanted:
                self._adopt(shard, wanted, indexed)
            elif shard:
                self.report(severity, "stray-weights", "a second set of weights, which is no part of the model", name)
            if not shard or len(wanted) < len(shard.tensors):
                inventory.left_out[name] = sorted(shard.tensors.keys() - set(wanted)) if shard else []

    def _adopt(self, shard: Shard, wanted: list[str], indexed: bool) -> None:
        """Add tensors of a file that no index lists to the model."""
        inventory, name = self.inventory, shard.file.name
        inventory.shards[name] = shard
        inventory.tensors.update({tensor: shard.tensors[tensor] for tensor in wanted})
        if not all(self.membership.place(tensor).mtp for tensor in wanted):
            self.report("error", "index-unlisted-file", "holds part of the model, but no index lists it", name)
        elif indexed or len(wanted) < len(shard.tensors):
            self.report("warning", "index-unlisted-file", "holds the MTP head, but no index lists it", name)
        else:
            inventory.loaded.add(name)
