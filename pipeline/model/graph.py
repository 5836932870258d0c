"""The module that runs Darknet layers, as a backbone or as a neck."""

from collections.abc import Sequence

from torch import Tensor, nn

from pipeline.model import specs
from pipeline.model.blocks import build_block
from pipeline.model.shapes import Shape, layer_strides, output_shapes


class LayerGraph(nn.Module):
    def __init__(self, spec: specs.Graph, inputs: Sequence[Shape]) -> None:
        super().__init__()
        shapes, layers = output_shapes(spec.layers, inputs), list(enumerate(spec.layers))
        self.spec = spec
        self.blocks = nn.ModuleList(build_block(layer, shapes[index - 1].channels) for index, layer in layers)
        self._sources = [specs.sources(layer, index) for index, layer in layers]
        self._last_reader = {source: index for index, sources in enumerate(self._sources) for source in sources}

    def forward(self, inputs: list[Tensor]) -> list[Tensor]:
        maps = dict(enumerate(inputs, -len(inputs)))
        for index, (block, sources) in enumerate(zip(self.blocks, self._sources, strict=True)):
            maps[index] = block(*(maps[source] for source in sources))
            for source in sources:
                if self._last_reader[source] == index and source not in self.spec.outputs:
                    maps.pop(source, None)
        return [maps[index] for index in self.spec.outputs]


class DarknetBackbone(LayerGraph):
    def modules_up_to(self, stride: int) -> list[nn.Module]:
        """Those that work on maps of this stride or finer."""
        strides = layer_strides(self.spec.layers)
        return [block for index, block in enumerate(self.blocks) if strides[index] <= stride]
