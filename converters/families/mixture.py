"""What mixtures of experts have in common: a router, and gated MLPs that are stored one by one or fused."""

from collections.abc import Sequence
from dataclasses import dataclass

from converters import specs
from converters.families.module import MLP_NAMES, Module
from converters.sources.config import Config


@dataclass(frozen=True)
class Mixture:
    """Reads the parts of a layer that has `count` experts, each with `size` inner entries."""

    config: Config
    count: int
    size: int
    width: int
    activation: str

    def router(self, module: Module, *, normalizes: bool) -> specs.Router:
        self.config.ignore("output_router_logits", "router_aux_loss_coef")
        top_k = self.config.size("num_experts_per_tok")
        if top_k > self.count:
            raise self.config.refuse("num_experts_per_tok", f"there are only {self.count} experts")
        return specs.Router(module.linear(self.count, self.width), top_k, normalizes)

    def experts(self, module: Module, names: Sequence[str] = MLP_NAMES) -> list[specs.Mlp]:
        """If they are stored one by one, each has a gate, an up and a down of these `names`."""
        if module.checkpoint.has(f"{module.path}.gate_up_proj"):
            return self.fused_experts(module, "gate_up_proj", "down_proj")
        experts = (module / index for index in range(self.count))
        return [expert.gated_mlp(self.width, self.size, self.activation, names=names) for expert in experts]

    def fused_experts(self, module: Module, gate_up_name: str, down_name: str) -> list[specs.Mlp]:
        """Read them from two weights: their gates above their ups, [count, 2 * size, width], and their downs."""
        gate_ups = module.checkpoint.matrices(f"{module.path}.{gate_up_name}", self.count, 2 * self.size, self.width)
        downs = module.checkpoint.matrices(f"{module.path}.{down_name}", self.count, self.width, self.size)
        experts = []
        for gate_up, down in zip(gate_ups, downs, strict=True):
            gate = specs.Linear(gate_up.part(0, self.size))
            up = specs.Linear(gate_up.part(self.size, 2 * self.size))
            experts.append(specs.Mlp(gate, up, specs.Linear(down), self.activation))
        return experts
