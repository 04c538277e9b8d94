"""Settings and prompts for a tiny Gemma 4."""

import json

import pytest

from tests.support.paths import FIXTURES

CASES = [
    pytest.param(FIXTURES / name, case, id=f"{name}-{index}")
    for name in ("gemma4-ple", "gemma4-omni")
    for index, case in enumerate(json.loads((FIXTURES / name / "expected.json").read_text())["cases"])
]
SLIDING, FULL = "sliding_attention", "full_attention"
# The released E2B at a small size, in the spelling of its config.json.
E2B = {
    "text": {
        "num_hidden_layers": 15,
        "layer_types": [SLIDING, SLIDING, SLIDING, SLIDING, FULL] * 3,
        "num_kv_shared_layers": 5,
        "num_attention_heads": 8,
        "num_key_value_heads": 1,
        "per_layer_config": None,
        "global_head_dim": 32,
        "num_global_key_value_heads": None,
        "expert_intermediate_size": None,
    },
    "vision": {"rope_parameters": {"rope_theta": 100.0, "rope_type": "default"}, "default_output_length": 280},
    "audio": {"subsampling_conv_channels": [128, 32]},
}
