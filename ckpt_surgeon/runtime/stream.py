"""All batches of a text through one layer, then through the next.

What happens between layers (masks, rotary positions, the last norm) differs by model, and stays transformers' code. To
learn what a layer is called with, the model's own `forward` is run up to that layer, with each earlier layer replaced
by a function that returns the output that was saved for the batch.
"""

from collections.abc import Callable, Hashable, Iterator, Mapping, MutableMapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryFile, gettempdir
from typing import IO, Any, NamedTuple

import torch

from ckpt_surgeon.errors import SurgeonError
from ckpt_surgeon.runtime.internals import pytree

MEMORY_BYTES = 256 << 20  # for each store of hidden states
STREAM_BYTES = 1 << 30  # for the states between two layers, which are read and written again for each layer
_PLAIN = (torch.Tensor, bool, int, float, str, torch.dtype, torch.device, type(None))


class _OnDisk(NamedTuple):
    offset: int
    nbytes: int
    shape: torch.Size
    dtype: torch.dtype
    device: torch.device


def bytes_of(tensor: torch.Tensor) -> memoryview:
    return tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy().data


class States:
    """A mapping of tensors, or of tuples and dicts of them. Beyond `memory_bytes`, they go to a file in `folder`.

    A value must not be changed once it is in.
    """

    def __init__(self, folder: Path | None = None, memory_bytes: int | None = None) -> None:
        self._folder, self._memory_bytes = folder, MEMORY_BYTES if memory_bytes is None else memory_bytes
        self._entries: dict[Hashable, tuple[list[Any], pytree.TreeSpec]] = {}
        self._bytes_in_memory = 0
        self._file: IO[bytes] | None = None
        self._file_size = 0
        self._free_offsets: dict[int, list[int]] = {}  # by length

    def __setitem__(self, key: Hashable, value: Any) -> None:
        self._discard(key)
        leaves, structure = pytree.tree_flatten(value)
        kept = [self._keep(leaf) if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves]
        self._entries[key] = kept, structure

    def __getitem__(self, key: Hashable) -> Any:
        leaves, structure = self._entries[key]
        restored = [self._read(leaf) if isinstance(leaf, _OnDisk) else leaf for leaf in leaves]
        return pytree.tree_unflatten(restored, structure)

    def __len__(self) -> int:
        return len(self._entries)

    def close(self) -> None:
        self._entries.clear()
        if self._file:
            self._file.close()

    def _discard(self, key: Hashable) -> None:
        leaves = self._entries.pop(key)[0] if key in self._entries else []
        for leaf in leaves:
            if isinstance(leaf, _OnDisk):
                self._free_offsets.setdefault(leaf.nbytes, []).append(leaf.offset)
            elif isinstance(leaf, torch.Tensor):
                self._bytes_in_memory -= leaf.nbytes

    def _keep(self, tensor: torch.Tensor) -> torch.Tensor | _OnDisk:
        if self._bytes_in_memory + tensor.nbytes <= self._memory_bytes or not tensor.nbytes:
            self._bytes_in_memory += tensor.nbytes
            return tensor
        if free := self._free_offsets.get(tensor.nbytes):
            offset = free.pop()
        else:
            offset = self._file_size
            self._file_size += tensor.nbytes
        try:
            self._file = self._file or TemporaryFile(dir=self._folder)  # noqa: SIM115
            self._file.seek(offset)
            self._file.write(bytes_of(tensor))
            self._file.flush()
        except OSError as error:
            if self._folder:
                raise SurgeonError(f"{self._folder}: {error.strerror}. Free some space, and run again.") from None
            raise SurgeonError(f"{gettempdir()}: {error.strerror}. Set TMPDIR, or lower `max_tokens`.") from None
        return _OnDisk(offset, tensor.nbytes, tensor.shape, tensor.dtype, tensor.device)

    def _read(self, slot: _OnDisk) -> torch.Tensor:
        assert self._file
        data = torch.empty(slot.nbytes, dtype=torch.uint8)
        self._file.seek(slot.offset)
        self._file.readinto(data.numpy().data)  # type: ignore[attr-defined]
        return data.view(slot.dtype).view(slot.shape).to(slot.device)


class LayersEntangled(SurgeonError):
    """The model passes more between its layers than their outputs, so it can only be run whole."""

    def __init__(self, name: str) -> None:
        super().__init__(f"{name}: its layers cannot run one at a time, which `calibration` and fit need.")


class Call(NamedTuple):
    """The arguments of a layer for one batch."""

    arguments: tuple[Any, ...]
    keywords: dict[str, Any]

    @property
    def hidden(self) -> torch.Tensor:
        hidden: torch.Tensor = self.arguments[0] if self.arguments else self.keywords["hidden_states"]
        return hidden

    def mappings(self) -> dict[str, MutableMapping[Any, Any]]:
        """Layers share keys and values by writing them into a mapping that all of them are given."""
        return {name: value for name, value in self.keywords.items() if isinstance(value, MutableMapping)}


class _Saved(NamedTuple):
    output: Any  # of the last layer that has run
    shared: dict[str, dict[Any, Any]]  # what the layers so far have written into mappings, by keyword


class _Reached(BaseException):
    """Ends the model's `forward` early. It is no Exception, so that the model cannot catch it."""

    def __init__(self, call: Call) -> None:
        self.call = call


def hidden_of(output: Any) -> torch.Tensor:
    """The hidden states in a layer's output. Some layers return more than those."""
    hidden: torch.Tensor = output if isinstance(output, torch.Tensor) else output[0]
    return hidden


@contextmanager
def replaced_forward(module: torch.nn.Module, function: Callable[..., Any]) -> Iterator[None]:
    module.forward = function
    try:
        yield
    finally:
        del module.forward


class Stream:
    """The hidden states of all batches on their way through the layers. Each batch is a matrix of token ids."""

    def __init__(
        self, name: str, network: Any, layers: list[torch.nn.Module], batches: Sequence[torch.Tensor], states: States
    ) -> None:
        self._name, self._network, self._layers = name, network, layers
        self._lm_head: torch.nn.Module = network.get_output_embeddings()
        self._batches, self._states = batches, states
        self._layers_done = [0] * len(batches)

    def call(self, batch: int) -> Call:
        """The arguments of the first layer that this batch has not passed."""
        index = self._layers_done[batch]
        saved = self._saved(batch)
        call = self.call_of(self._layers[index], batch, saved)
        if batch == 0:
            self._require_separable(call, self._layers[index])
        for name, entries in saved.shared.items():
            call.mappings().get(name, {}).update(entries)
        return call

    def step(self, batch: int) -> tuple[torch.Tensor, torch.Tensor]:
        """Send a batch through its next layer, and give the hidden states before and after."""
        index = self._layers_done[batch]
        call = self.call(batch)
        before = {name: dict(mapping) for name, mapping in call.mappings().items()}
        output = self._layers[index](*call.arguments, **call.keywords)
        shared = self._saved(batch).shared if before else {}
        for name, mapping in call.mappings().items():
            written = {key: value for key, value in mapping.items() if value is not before[name].get(key)}
            shared[name] = shared.get(name, {}) | written
        if not _is_plain((output, shared)):
            raise LayersEntangled(self._name)
        self._states[batch] = _Saved(output, shared)
        self._layers_done[batch] += 1
        return call.hidden, hidden_of(output)

    def try_step(self, batch: int) -> torch.Tensor:
        """What `step` would give for the hidden states, while the batch stays before its layer."""
        call = self.call(batch)
        return hidden_of(self._layers[self._layers_done[batch]](*call.arguments, **call.keywords))

    def last_output(self, batch: int) -> torch.Tensor:
        return hidden_of(self._saved(batch).output)

    def run_rest(self, batch: int) -> Any:
        """Run what follows the last layer, and give the model's own output."""
        return self._replay(batch, self._saved(batch).output, len(self._layers))

    def lm_head_input(self, batch: int, last_hidden: torch.Tensor | None = None) -> torch.Tensor:
        """What reaches the LM head after the last layer, or what would if that layer had given `last_hidden`."""
        output = self._saved(batch).output
        if last_hidden is not None:
            output = last_hidden if isinstance(output, torch.Tensor) else (last_hidden, *output[1:])
        return self.call_of(self._lm_head, batch, _Saved(output, {})).hidden

    def call_of(self, layer: torch.nn.Module, batch: int, saved: _Saved | None = None, **inputs: Any) -> Call:
        """What the model calls a layer with. `inputs` are further arguments for the model."""
        output = (saved or self._saved(batch)).output
        return self._stop_at(layer, lambda count: self._replay(batch, output, count, **inputs))

    def _saved(self, batch: int) -> _Saved:
        saved: _Saved = self._states[batch] if self._layers_done[batch] else _Saved(None, {})
        return saved

    def _stop_at(self, layer: torch.nn.Module, replay: Callable[[int], Any]) -> Call:
        def stop(*arguments: Any, **keywords: Any) -> None:
            raise _Reached(Call(arguments, keywords))

        layers = self._layers
        try:
            with replaced_forward(layer, stop):
                replay(layers.index(layer) if layer in layers else len(layers))
        except _Reached as reached:
            return reached.call
        raise LayersEntangled(self._name)

    def _replay(self, batch: int, output: Any, count: int, earlier: Any = None, **inputs: Any) -> Any:
        """Run the model with `count` layers replaced. The last of them gives `output`, as do the others by default."""
        passed = 0

        def saved_output(index: int, *arguments: Any, **keywords: Any) -> Any:
            nonlocal passed
            if index != passed:
                raise LayersEntangled(self._name)
            passed += 1
            # Only the last one needs a copy: the next layer may change its input in place.
            if passed == count:
                return pytree.tree_map_only(torch.Tensor, torch.clone, output)
            return output if earlier is None else earlier

        with ExitStack() as stack:
            for index, layer in enumerate(self._layers):
                if index < count:
                    stack.enter_context(replaced_forward(layer, partial(saved_output, index)))
            return self._network(input_ids=self._batches[batch], use_cache=False, **inputs)

    def _require_separable(self, call: Call, target: torch.nn.Module) -> None:
        """The call must not change when the outputs of all but the latest layer do."""
        output = self._saved(0).output
        other = pytree.tree_map_only(torch.Tensor, torch.ones_like, output)
        again = self._stop_at(target, lambda count: self._replay(0, output, count, other))
        ours, theirs = (pytree.tree_leaves(_with_dicts(each)) for each in (call, again))
        if not _is_plain(ours) or len(ours) != len(theirs) or not all(map(_same, ours, theirs)):
            raise LayersEntangled(self._name)

    def require_separable_end(self) -> None:
        self._require_separable(self.call_of(self._lm_head, 0), self._lm_head)


def _with_dicts(call: Call) -> Any:
    keywords = {name: dict(value) if isinstance(value, Mapping) else value for name, value in call.keywords.items()}
    return call.arguments, keywords


def _is_plain(tree: Any) -> bool:
    return all(isinstance(leaf, _PLAIN) for leaf in pytree.tree_leaves(tree))


def _same(one: Any, other: Any) -> bool:
    if isinstance(one, torch.Tensor):
        return one.shape == other.shape and bool(((one == other) | (one != one)).all())
    return bool(one == other)
