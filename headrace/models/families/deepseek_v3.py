"""DeepSeek-V3: latent attention, and experts after the first few layers."""

from collections.abc import Callable

from headrace.models.decoder import Decoder, assemble
from headrace.models.layers.base import Layer, Sublayer
from headrace.models.layers.experts import load_grouped_mixture
from headrace.models.layers.latent_attention import load_latent_attention
from headrace.models.layers.mlp import load_mlp
from headrace.models.layers.prediction_head import HeadNames, load_prediction_head
from headrace.models.source import Source


def load(model: Source, load_attention: Callable[[Source], Sublayer] = load_latent_attention) -> Decoder:
    config = model.config

    def load_layer(index: int) -> Layer:
        layer, is_dense = model.under(f"layers.{index}"), index < (config.first_k_dense_replace or 0)
        return load_attention(layer), load_mlp(layer) if is_dense else load_grouped_mixture(layer)

    count = config.num_hidden_layers  # the prediction head is stored as one more layer
    head = load_prediction_head(model.under(f"layers.{count}"), HeadNames(), lambda: load_layer(count))
    return assemble(model, [load_layer(index) for index in range(count)], head)
