"""Per-layer embeddings: each layer gates a small vector of the token into the residual stream."""

from dataclasses import dataclass

from headrace.models.formats.rounding import quantize
from headrace.models.layers.base import Pass, Sublayer
from headrace.models.source import Source
from headrace.ops.interface import Rows
from headrace.ops.parts import Activation, Weights
from headrace.ops.quantized import copy_row


@dataclass(frozen=True)
class LayerInputs(Sublayer):
    """Before the first layer. Both of its results have `size` columns for each layer."""

    size: int
    table: Weights
    projection: Weights
    norm: Weights

    def __call__(self, run: Pass, x: Rows) -> Rows:
        run.carried = run.ops.linear(x, None, self.projection), run.ops.embed(self.table, self.size**0.5)
        return x


@dataclass(frozen=True)
class AddLayerInput(Sublayer):
    inputs: LayerInputs
    index: int
    gate: Weights
    activation: Activation
    out: Weights
    out_norm: Weights

    def __call__(self, run: Pass, x: Rows) -> Rows:
        ops, size = run.ops, self.inputs.size
        projected, embedded = (ops.columns(each, self.index * size, size) for each in run.carried)
        own = ops.add(ops.normalize(projected, self.inputs.norm), embedded)
        gated = ops.gate(own, ops.linear(x, None, self.gate), self.activation)
        return ops.add(x, ops.linear(gated, None, self.out), self.out_norm)


# The model scales the projection by hidden^-1/2 and each layer's input by 2^-1/2. A norm follows each, where
# a factor changes only the epsilon.
def load_layer_inputs(model: Source) -> LayerInputs:
    config, size = model.config, model.config.hidden_size_per_layer_input
    width = config.num_hidden_layers * size
    table = model.weight("embed_tokens_per_layer", config.vocab_size_per_layer_input, width)
    image_token_id = getattr(config, "image_token_id", None)
    if image_token_id is not None and image_token_id < len(table):  # an image's positions count as padding
        copy_row(table, config.pad_token_id or 0, image_token_id)
    return LayerInputs(
        size,
        model.backend.load_matrix(quantize(table, model.quantize, is_vocabulary=True)),
        model.matrix(model.projection("per_layer_model_projection", width, config.hidden_size)),
        model.norm("per_layer_projection_norm", size, config.rms_norm_eps * config.hidden_size),
    )


def load_layer_input(layer: Source, inputs: LayerInputs, index: int) -> AddLayerInput:
    hidden = layer.config.hidden_size
    return AddLayerInput(
        inputs,
        index,
        gate=layer.matrix(layer.projection("per_layer_input_gate", inputs.size, hidden)),
        activation=layer.activation,
        out=layer.matrix(layer.projection("per_layer_projection", hidden, inputs.size)),
        out_norm=layer.norm("post_per_layer_input_norm", epsilon=2 * layer.config.rms_norm_eps),
    )
