from rloom.config.schema import FrozenRole
from rloom.models.causal import CausalLM
from rloom.models.hosting import HostedModel
from rloom.training.engine import Engine
from rloom.training.ranks import Ranks


def hosted(model, temperature=1.0, budget=4096, longest=40):
    module = CausalLM(model, temperature)
    return HostedModel(module, Engine(module, FrozenRole(zero_stage=0), "float32", Ranks.alone()), budget, longest)
