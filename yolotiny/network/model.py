"""A whole model: a spec with a list of layers and their weights, or a spec with only a graph."""

from dataclasses import dataclass, field, replace

from typing_extensions import Self

from yolotiny.network.blocks import Part, Weights
from yolotiny.network.layers import NORM_EPSILON, Conv
from yolotiny.network.network import Network
from yolotiny.spec.spec import Spec


@dataclass(frozen=True)
class Blueprint:
    """A network and its spec, without weights. The spec's layout is the network's heads."""

    spec: Spec
    network: Network

    def with_network(self, network: Network) -> Self:
        """Return it with another network, which the spec follows."""
        spec = replace(self.spec, layout=network.layout, size_step=network.size_step)
        return replace(self, spec=spec, network=network)

    def with_spec(self, spec: Spec) -> Self:
        """Return it with another spec, whose heads the network follows."""
        assert spec.heads is not None
        return replace(self, spec=spec, network=self.network.with_layout(spec.heads))

    def at_size(self, size: tuple[int, int]) -> Self:
        """Return it with another input size."""
        return replace(self, spec=self.spec.at_size(size))


@dataclass(frozen=True)
class Model(Blueprint):
    """A network with its weights and its spec. Importers return one, and writers take one."""

    weights: Weights

    def folded(self) -> "Model":
        """Return the same function with each batch norm folded into its convolution, which then has a bias."""
        layers = [
            replace(layer, bias=True, batch_norm=False, epsilon=NORM_EPSILON) if isinstance(layer, Conv) else layer
            for layer in self.network.layers
        ]
        network = replace(self.network, layers=tuple(layers), aliases={})
        weights = {}
        for old, new in zip(self.network.live_blocks, network.live_blocks, strict=True):
            weights[new.kernel], weights[new.names[Part.BIAS]] = old.folded(self.weights)
        return Model(self.spec, network, weights)


@dataclass(frozen=True)
class GraphModel:
    """A model without a network: its ONNX graph has operators that are not among our layers.

    The graph takes one normalised image of the spec's size, and gives `TableLayout.decoded`.
    """

    spec: Spec
    graph: bytes = field(repr=False)
    # The graph's float tensors, by its own names.
    weights: Weights = field(repr=False)
    # What kept it from being read as a network.
    obstacle: str

    def with_spec(self, spec: Spec) -> Self:
        return replace(self, spec=spec)


AnyModel = Model | GraphModel
