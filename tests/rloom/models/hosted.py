from rloom.config.schema import FrozenRole
from rloom.engine.engine import Engine
from rloom.engine.ranks import Ranks
from rloom.models.causal import CausalLM
from rloom.models.logprobs import LogprobRunner


def hosted(model, temperature=1.0, budget=4096, longest=40):
    module = CausalLM(model, temperature)
    return LogprobRunner(module, Engine(module, FrozenRole(zero_stage=0), "float32", Ranks.alone()), budget, longest)
