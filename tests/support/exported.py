"""The model of `fixtures/llama-dynamic` in transformers, with the weights that its graph holds."""

import functools

import numpy as np
import torch
import transformers
from ai_edge_litert import schema_py_generated as schema

from edge.bundle.container import Bundle, Kind
from tests.support.foreign import fixture

_CONFIG = {
    "vocab_size": 512,
    "hidden_size": 64,
    "intermediate_size": 160,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "hidden_act": "gelu_pytorch_tanh",
}
# The graph's operators that have weights, each in its second input. The composites are the norms.
_WEIGHTED = (
    schema.BuiltinOperator.EMBEDDING_LOOKUP,
    schema.BuiltinOperator.STABLEHLO_COMPOSITE,
    schema.BuiltinOperator.FULLY_CONNECTED,
)
_LAYER = (
    "input_layernorm",
    "self_attn.q_proj",
    "self_attn.k_proj",
    "self_attn.v_proj",
    "self_attn.o_proj",
    "post_attention_layernorm",
    "mlp.gate_proj",
    "mlp.up_proj",
    "mlp.down_proj",
)


def _weights():
    """In the order in which `decode` uses them."""
    bundle = Bundle(fixture("llama-dynamic"))
    model = schema.ModelT.InitFromPackedBuf(bytes(bundle.view(bundle.require(Kind.GRAPH))))
    graph = next(graph for graph in model.subgraphs if graph.name == b"decode")
    for operator in graph.operators:
        if model.operatorCodes[operator.opcodeIndex].builtinCode in _WEIGHTED:
            tensor = graph.tensors[operator.inputs[1]]
            values = np.frombuffer(model.buffers[tensor.buffer].data, np.float32)
            yield torch.tensor(values.reshape(tensor.shape))


@functools.cache
def _model():
    config = transformers.LlamaConfig(**_CONFIG)
    layers = [f"model.layers.{index}.{name}" for index in range(config.num_hidden_layers) for name in _LAYER]
    modules = ["model.embed_tokens", *layers, "model.norm", "lm_head"]
    model = transformers.LlamaForCausalLM(config)
    model.load_state_dict({f"{module}.weight": weight for module, weight in zip(modules, _weights(), strict=True)})
    return model.eval()


def dynamic_llama_logits(ids, open_spans=()):
    """The logits after each token. Attention is causal, except that the tokens in one span all see each other."""
    visible = torch.ones(len(ids), len(ids), dtype=torch.bool).tril()
    for span in open_spans:
        visible[span, span] = True
    mask = torch.where(visible, 0.0, -torch.inf)
    with torch.no_grad():
        return _model()(torch.tensor([ids]), attention_mask=mask[None, None]).logits[0]
