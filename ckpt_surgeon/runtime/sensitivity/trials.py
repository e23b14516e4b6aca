"""A layer's weights as each scheme would round them, or as a donor stores them."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from typing import NamedTuple

import torch

from ckpt_surgeon.codecs import weights as codecs
from ckpt_surgeon.codecs.plain import FLOAT
from ckpt_surgeon.core.codec import Encoding
from ckpt_surgeon.core.module import Module
from ckpt_surgeon.core.operations import from_array
from ckpt_surgeon.core.tensor import spans
from ckpt_surgeon.runtime.calibration.inputs import Inputs, LinearInputs, RoutedInputs, Sums, moments_of
from ckpt_surgeon.runtime.calibration.matrices import Experts, Matrix, Member, find_matrices
from ckpt_surgeon.runtime.calibration.rounding import WEIGHTS_AT_A_TIME, Activation, Routing, experts_at_a_time
from ckpt_surgeon.runtime.calibration.solver import Format, Solver
from ckpt_surgeon.runtime.experts import as_stack
from ckpt_surgeon.runtime.failures import require_finite
from ckpt_surgeon.runtime.weights import Weights


class Request(NamedTuple):
    """A unit and its trials, which are first the encodings to round it to, and then the donors to take it from."""

    name: str
    modules: Sequence[Module]  # with experts one by one
    encodings: Sequence[Encoding]
    donors: Sequence[int]
    examples: Sequence[Module]  # for each trial, one of the unit's modules as it is stored then


class Block:
    """Parameters that share their inputs: the members of a fused matrix, or one stack for a range of experts."""

    def __init__(self, members: dict[str, Member], experts: slice, sums: Callable[[], list[Sums]]) -> None:
        self.experts, self._members, self._sums = experts, members, sums

    @property
    def weights(self) -> dict[str, torch.Tensor]:
        """By parameter, as [matrix, row, column]."""
        return {name: as_stack(m.owner, m.parameter)[self.experts] for name, m in self._members.items()}

    @property
    def count(self) -> int:
        """Of the matrices in the whole stack."""
        member = next(iter(self._members.values()))
        return len(as_stack(member.owner, member.parameter))

    def rounded(self, rows: torch.Tensor, encoding: Encoding, dtype: str) -> torch.Tensor:
        """Any rows of the weights, as a build would round them. Each row is rounded on its own."""
        module = next(iter(self._members.values())).module
        require_finite(rows, module.name)
        if not encoding.codec.grid(encoding.bits):
            flat = from_array(rows.flatten(0, 1), module.name)
            plain = Module(module.name, {"weight": flat}, FLOAT, flat.shape, module.place)
            values = codecs.encode([plain], encoding, dtype)[0].values()
            return torch.from_numpy(values).to(rows.device).view(rows.shape)
        format = Format.of(codecs.encode([module], encoding, dtype)[0])
        global_scales = format.global_scales(rows.abs().amax((1, 2)).float())
        bands = torch.split(rows, max(1, WEIGHTS_AT_A_TIME[rows.device.type] // rows[:, 0].numel()), dim=1)
        return torch.cat([self._solver.solve(band, format, global_scales).values() for band in bands], dim=1)

    @cached_property
    def _solver(self) -> Solver:
        return Solver(moments_of(self._sums()))


class Layer:
    """The requested units among some parameters. Make it while they are filled, and let `watched` see the text."""

    def __init__(self, weights: Weights, names: Sequence[str], requests: Sequence[Request], tokens: int) -> None:
        self._requests = {module.name: request for request in requests for module in request.modules}
        modules = {module.name: module for request in requests for module in request.modules}
        matrices = find_matrices(weights, names, modules)
        self.weights = weights
        self._paths = {module: path for path, module in weights.model.named_modules()}
        self._linear = [(matrix, LinearInputs(matrix[0].owner, sees_all_tokens=False)) for matrix in matrices.linear]
        self._experts = [(experts, RoutedInputs(experts.owner, tokens)) for experts in matrices.experts]
        # One expert shows the parameters of all.
        self._examples = [*matrices.linear, *(m for each in matrices.experts for m in (each.first[0], each.down[0]))]

    @property
    def watched(self) -> list[Inputs]:
        return [*(inputs for _, inputs in self._linear), *(routed for _, routed in self._experts)]

    @property
    def requests(self) -> list[Request]:
        return list({request.name: request for request in map(self._request_of, self._examples)}.values())

    def blocks(self, request: Request) -> Iterator[Block]:
        for matrix, inputs in self._linear:
            if self._request_of(matrix) is request:
                yield self._block(matrix, slice(0, 1), [inputs.sums].copy)
        for experts, routed in self._experts:
            if self._request_of(experts.down[0]) is request:
                yield from self._expert_blocks(experts, routed)

    def _expert_blocks(self, experts: Experts, routed: RoutedInputs) -> Iterator[Block]:
        stack, down_stack = experts.stacks
        count, columns, inner = down_stack.shape
        routing = Routing(routed, count)

        def first_sums(numbers: range) -> list[Sums]:
            return [routing.sums(expert, columns, lambda inputs, _: (inputs, inputs)) for expert in numbers]

        def down_sums(numbers: range) -> list[Sums]:
            activations = {expert: Activation(experts, expert, stack[expert]) for expert in numbers}
            return [routing.sums(expert, inner, partial(_in_one_model, each)) for expert, each in activations.items()]

        for start, stop in spans(count, experts_at_a_time(columns, inner, WEIGHTS_AT_A_TIME[stack.device.type])):
            yield self._block(experts.first[0], slice(start, stop), partial(first_sums, range(start, stop)))
            yield self._block(experts.down[0], slice(start, stop), partial(down_sums, range(start, stop)))

    def _block(self, matrix: Matrix, experts: slice, sums: Callable[[], list[Sums]]) -> Block:
        return Block({self._parameter(member): member for member in matrix}, experts, sums)

    def _parameter(self, member: Member) -> str:
        return f"{self._paths[member.owner]}.{member.parameter}"

    def _request_of(self, matrix: Matrix) -> Request:
        return self._requests[matrix[0].module.name]

    def parameters(self, request: Request) -> list[str]:
        own = (matrix for matrix in self._examples if self._request_of(matrix) is request)
        return list(dict.fromkeys(self._parameter(member) for matrix in own for member in matrix))


def _in_one_model(activation: Activation, inputs: torch.Tensor, _: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Here no layer before has been rounded, so the original model need not be computed beside it."""
    result, _ = activation(inputs, inputs[:0])
    return result, result


def donor_weight(donor: Weights, name: str) -> torch.Tensor:
    with donor.loaded([name]):
        return donor.stack(name)
