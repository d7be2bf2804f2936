"""Follow a Paddle graph's operators, and keep what each variable stands for."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from yolotiny.formats.checkpoint import MismatchError
from yolotiny.formats.programs import Graph, Op
from yolotiny.importing.nodes import Node, image_node
from yolotiny.importing.operands import NOT_UNDERSTOOD, Unsupported, cause_of, not_a_network
from yolotiny.importing.paddle.array_operators import ARRAY_OPERATORS
from yolotiny.importing.paddle.operands import Call, Folded, Operand, Stored
from yolotiny.importing.paddle.operators import OPERATORS
from yolotiny.importing.samples import FREE_SIZE, Sampler, SampleValues
from yolotiny.spec.layer import LayerError


@dataclass(frozen=True)
class Variable:
    """A variable as one operator left it. Paddle 1.x writes some several times."""

    name: str
    # The operator's number, or -1 for an input or a parameter.
    operator: int = -1


@dataclass(frozen=True)
class Step:
    """An operator, and the variables that it reads, by slot."""

    op: Op
    reads: Mapping[str, Sequence[Variable]]

    @property
    def first(self) -> Variable:
        return (self.reads.get("X") or self.reads["Input"])[0]


def fixed_size(graph: Graph, image: str) -> tuple[int, int] | None:
    """Return the width and the height that a graph declares for its image, if it does."""
    height, width = graph.shapes.get(image, (0, 0, 0, 0))[2:]
    return (width, height) if min(width, height) > 0 else None


class Tracer:
    """Goes through the operators in order. One that cannot be followed is an error only if a head depends on it."""

    def __init__(self, graph: Graph, values: Mapping[str, np.ndarray]) -> None:
        """`values` holds the parameters, where they are known. Those that are single numbers are folded."""
        self.graph = graph
        self.operands: dict[Variable, Operand] = {
            Variable(name): Stored(name, shape, values.get(name)) for name, (_, shape) in graph.parameters.items()
        }
        self.steps: dict[int, Step] = {}
        self.fetched: list[Variable] = []
        # The name under which each input's variable is fed.
        self.inputs: dict[str, str] = {}
        self.images: dict[Node, str] = {}
        # For each node, the first variable that held it.
        self.holders: dict[Node, Variable] = {}
        self._latest: dict[str, Variable] = {name: Variable(name) for name in graph.parameters}
        self._sampler = Sampler(FREE_SIZE)

    def take_as_image(self, name: str, planes: int) -> None:
        self._latest[name] = Variable(name)
        self.operands[Variable(name)] = node = image_node(planes)
        self.images[node] = name
        self._sampler = Sampler(fixed_size(self.graph, name) or FREE_SIZE)

    def _take_as_input(self, name: str, op: Op) -> None:
        self.inputs[name] = op.attributes["name"] if op.kind == "data" else name
        shape = self.graph.shapes.get(name, ())
        if len(shape) == 4 and shape[1] in (1, 3):
            self.take_as_image(name, shape[1])
            return
        self._latest[name] = Variable(name)
        cause = f"its input {self.inputs[name]} has the shape {list(shape)}, not [N, 3 or 1, H, W]"
        self.operands[Variable(name)] = Unsupported(op.place, cause)

    def _read(self, name: str, op: Op, later: set[str]) -> Variable:
        if name not in self._latest and name in later:
            raise MismatchError(
                f"{self.graph.path} has a cycle, or its operators are out of order: {op.place} reads {name} before "
                "anything has written it. Export the model again."
            )
        if name not in self._latest:
            # A training program has no operator that feeds its inputs.
            self._take_as_input(name, op)
        return self._latest[name]

    def _computed(self, call: Call) -> list[Operand]:
        """Compute an operator by NumPy: on constants, or on the sample values of layers."""
        with np.errstate(all="ignore"):
            results = ARRAY_OPERATORS[call.op.kind](call)
        arrays = [np.asarray(result) for result in (results if isinstance(results, list) else [results])]
        if any(isinstance(operand, Node | SampleValues) for operand in call.all_operands):
            return [*self._sampler.results(call.all_operands, arrays, call.op.place)]
        from_shape = any(isinstance(operand, Folded) and operand.from_shape for operand in call.all_operands)
        return [Folded(array, from_shape) for array in arrays]

    def _as_layers(self, call: Call) -> list[Operand]:
        if call.op.kind not in OPERATORS:
            raise LayerError("this operator is not supported")
        results = OPERATORS[call.op.kind](call)
        return results if isinstance(results, list) else [results]  # type: ignore[list-item]

    def _results(self, call: Call) -> Sequence[Operand] | Unsupported:
        op = call.op
        refused = next((operand for operand in call.all_operands if isinstance(operand, Unsupported)), None)
        # A size or a shape that was computed in a way that we cannot follow may be known by other means.
        takes_hints = ("interp" in op.kind or "reshape" in op.kind) and not isinstance(call.first, Unsupported)
        if refused and not takes_hints:
            return refused
        if {op.attributes.get("data_format"), op.attributes.get("data_layout")} & {"NHWC", "NDHWC"}:
            return Unsupported(op.place, "a channels-last layout is not supported")
        causes = []
        for follow in (self._as_layers, self._computed) if op.kind in ARRAY_OPERATORS else (self._as_layers,):
            try:
                return follow(call)
            except NOT_UNDERSTOOD as error:
                causes.append(cause_of(error))
        if sample := next((operand for operand in call.all_operands if isinstance(operand, SampleValues)), None):
            return Unsupported(sample.place, "values are rearranged in a way that no supported layer does")
        return Unsupported(op.place, causes[0])

    def run(self, ops: Sequence[Op]) -> None:
        written = {name for op in ops for name in op.outputs}
        for op in ops:
            if op.kind in ("feed", "data"):
                for name in op.outputs:
                    self._take_as_input(name, op)
                continue
            step = Step(
                op, {slot: [self._read(name, op, written) for name in names] for slot, names in op.inputs.items()}
            )
            if op.kind == "fetch":
                self.fetched.append(step.first)
                continue
            self.steps[op.number] = step
            operands = {slot: [self.operands[variable] for variable in read] for slot, read in step.reads.items()}
            results = self._results(Call(op, self.graph, operands, self._sampler))
            if isinstance(results, Unsupported):
                results = [results] * len(op.outputs)
            for name, result in zip(op.outputs, results, strict=False):
                self._latest[name] = variable = Variable(name, op.number)
                self.operands[variable] = result
                if isinstance(result, Node):
                    self.holders.setdefault(result, variable)

    def upstream(self, variables: Iterable[Variable]) -> tuple[list[Step], set[Node]]:
        """Go back from variables to the nearest layers. Returns the steps on the way, in order, and those layers."""
        numbers: set[int] = set()
        nodes: set[Node] = set()
        pending = list(variables)
        while pending:
            variable = pending.pop()
            operand = self.operands[variable]
            if isinstance(operand, Node):
                nodes.add(operand)
            elif (
                not isinstance(operand, Folded | Stored) and variable.operator >= 0 and variable.operator not in numbers
            ):
                numbers.add(variable.operator)
                pending += [read for reads in self.steps[variable.operator].reads.values() for read in reads]
        return [self.steps[number] for number in sorted(numbers)], nodes

    def refusal(self, operand: Operand) -> MismatchError:
        """Word why something that must be a layer's output is not one."""
        cause = operand if isinstance(operand, Unsupported) else "a head is not the output of a layer"
        return not_a_network(self.graph.path, cause)

    def layer(self, variable: Variable) -> Node:
        """Return the node that a variable holds, or raise MismatchError with the operator that stands in the way."""
        operand = self.operands[variable]
        if not isinstance(operand, Node) or operand not in self.holders:
            raise self.refusal(operand)
        return operand
