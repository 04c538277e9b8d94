"""A tiny hybrid decoder, as a graph and in NumPy: a gated delta rule, then one head of attention.

It follows Google's exporter: the state is [1, heads, key size, value size], and a prefill knows padding by its token.
"""

import io

import numpy as np
from litert_lm_builder.runtime.proto.executor_metadata_pb2 import StateBuffer

from converters.graph import DType, Signature, TfliteModel, constant, ops, placeholder
from edge.bundle.container import Kind, Part
from tests.support.foreign import fixture, repacked

CONTEXT, PAD = 192, 0
_VOCABULARY, _HEADS, _SIZE, _WIDTH, _DECAY = 512, 2, 8, 16, 0.98
_STATE, _KEYS, _VALUES = "kv_cache_r_0", "kv_cache_k_0", "kv_cache_v_0"

_random = np.random.default_rng(0)
_Q, _K, _V = _random.normal(size=(3, _VOCABULARY, _HEADS, 1, _SIZE))
_K /= np.linalg.norm(_K, axis=-1, keepdims=True)
_RATE = _random.uniform(0.1, 0.5, (_VOCABULARY, _HEADS, 1, 1))
_ATTENTION = _random.normal(size=(3, _WIDTH, _WIDTH)) / _WIDTH**0.5
_HEAD = _random.normal(size=(_VOCABULARY, _WIDTH)) / 4


def reference_logits(ids):
    state, rows = np.zeros((_HEADS, _SIZE, _SIZE)), []
    for token in ids:
        state = state * _DECAY
        state = state + _K[token].swapaxes(1, 2) @ (_RATE[token] * (_V[token] - _K[token] @ state))
        rows.append((_Q[token] @ state).ravel())
    queries, keys, values = np.array(rows) @ _ATTENTION.swapaxes(1, 2)
    weights = np.tril(np.exp(queries @ keys.T / _WIDTH))
    return (rows + weights / weights.sum(-1, keepdims=True) @ values) @ _HEAD.T


def _delta_rule(state, tokens, *, padded):
    """The new state, and a row for each token."""
    rows, tables = [], [constant(table) for table in (_Q, _K, _V, _RATE)]
    is_real = constant((np.arange(_VOCABULARY) != PAD).reshape(-1, 1, 1, 1))
    for token in ops.split(tokens, 0, [1] * tokens.shape[0]):
        query, key, value, rate = (ops.lookup(table, token) for table in tables)
        new = ops.mul(state, _DECAY)
        error = ops.mul(rate, ops.sub(value, ops.matmul(key, new)))
        new = ops.add(new, ops.mul(ops.transpose(key, [0, 1, 3, 2]), error))
        state = ops.add(state, ops.mul(ops.sub(new, state), ops.lookup(is_real, token))) if padded else new
        rows.append(ops.reshape(ops.matmul(query, state), [1, 1, 1, _WIDTH]))
    return state, ops.concat(rows, 2)


def _signature(name, width):
    inputs = {
        "tokens": placeholder([1, width], DType.INT32),
        "input_pos": placeholder([width], DType.INT32),
        "mask": placeholder([1, 1, width, CONTEXT]),
        _STATE: placeholder([1, _HEADS, _SIZE, _SIZE]),
        _KEYS: placeholder([1, 1, CONTEXT, _WIDTH]),
        _VALUES: placeholder([1, 1, CONTEXT, _WIDTH]),
    }
    state, rows = _delta_rule(inputs[_STATE], ops.reshape(inputs["tokens"], [-1]), padded=width > 1)
    queries, keys, values = (ops.fully_connected(rows, constant(weight)) for weight in _ATTENTION)
    zero = constant([0], DType.INT32)
    start = ops.concat([zero, zero, ops.narrow(inputs["input_pos"], 0, 0, 1), zero], 0)
    keys, values = ops.update_slice(inputs[_KEYS], keys, start), ops.update_slice(inputs[_VALUES], values, start)
    outputs = {_STATE: state, _KEYS: keys, _VALUES: values}
    if width == 1:
        scores = ops.add(ops.div(ops.matmul(queries, keys, transpose_b=True), _WIDTH), inputs["mask"])
        rows = ops.reshape(ops.add(rows, ops.matmul(ops.softmax(scores), values)), [1, 1, _WIDTH])
        outputs["logits"] = ops.fully_connected(rows, constant(_HEAD))
    return Signature(name, inputs, outputs)


def _list_states(proto):
    buffers = proto.llm_executor_metadata.state_buffers
    del buffers[:]
    fields = [f"{call}_{side}_name" for call in ("prefill", "decode") for side in ("input", "output")]
    buffers.add(**dict.fromkeys(fields, _STATE), type=StateBuffer.TYPE_LINEAR_ATTENTION)
    buffers.add(**dict.fromkeys(fields, _KEYS), type=StateBuffer.TYPE_GLOBAL_KEY_CACHE, sequence_axis=2)
    buffers.add(**dict.fromkeys(fields, _VALUES), type=StateBuffer.TYPE_GLOBAL_VALUE_CACHE, sequence_axis=2)


def save_hybrid(target, *, listed=True):
    """With the tokenizer and the template of a fixture. Unless `listed`, only their names tell the states."""
    graph = io.BytesIO()
    TfliteModel([_signature("prefill_16", 16), _signature("prefill_4", 4), _signature("decode", 1)]).write(graph)
    part = Part(Kind.GRAPH, graph.getvalue(), {"model_type": "tf_lite_prefill_decode"})
    without = [Kind.GRAPH] if listed else [Kind.GRAPH, Kind.EXECUTOR_METADATA]
    return repacked(fixture("llama-static"), target, executor=_list_states, without=without, extra=[part])
