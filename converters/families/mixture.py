"""What mixtures of experts have in common: a router, and gated MLPs that are stored one by one or fused."""

from collections.abc import Sequence

from converters import specs
from converters.families.dense import Dense
from converters.families.module import Module
from converters.sources.config import Config


def read_router(config: Config, module: Module, count: int, width: int, *, normalizes: bool) -> specs.Router:
    config.ignore("output_router_logits", "router_aux_loss_coef")
    top_k = config.size("num_experts_per_tok")
    if top_k > count:
        raise config.refuse("num_experts_per_tok", f"there are only {count} experts")
    return specs.Router(module.linear(count, width), top_k, normalizes)


def read_experts(
    dense: Dense, module: Module, count: int, size: int, names: Sequence[str] = ("gate_proj", "up_proj", "down_proj")
) -> list[specs.Mlp]:
    """Read experts with `size` inner entries. Stored one by one, each has a gate, an up and a down of these `names`."""
    if module.checkpoint.has(f"{module.path}.gate_up_proj"):
        return fused_experts(dense, module, count, size, "gate_up_proj", "down_proj")
    gate_name, up_name, down_name = names
    experts = []
    for index in range(count):
        gate = (module / index / gate_name).linear(size, dense.width)
        up = (module / index / up_name).linear(size, dense.width)
        down = (module / index / down_name).linear(dense.width, size)
        experts.append(specs.Mlp(gate, up, down, dense.activation))
    return experts


def fused_experts(
    dense: Dense, module: Module, count: int, size: int, gate_up_name: str, down_name: str
) -> list[specs.Mlp]:
    """Read experts from two weights: their gates above their ups, [count, 2 * size, width], and their downs."""
    gate_ups = module.checkpoint.matrices(f"{module.path}.{gate_up_name}", count, 2 * size, dense.width)
    downs = module.checkpoint.matrices(f"{module.path}.{down_name}", count, dense.width, size)
    experts = []
    for gate_up, down in zip(gate_ups, downs, strict=True):
        gate = specs.Linear(gate_up.part(0, size))
        up = specs.Linear(gate_up.part(size, 2 * size))
        experts.append(specs.Mlp(gate, up, specs.Linear(down), dense.activation))
    return experts
