import pytest

from cluster.placement import place
from rloom.config.loading import load_config
from rloom.config.rloo import RlooConfig
from rloom.planning.estimate import Planner
from tests.rloom.planning.published import folder_of


@pytest.fixture(scope="session")
def planner_of(tmp_path_factory):
    """For published shapes. Without a `reward_model`, the job has a reward function."""
    parent = tmp_path_factory.mktemp("shapes")

    def of(model="qwen2.5-7b", reward_model=None, schema=RlooConfig, mean_completion=None, **settings):
        names = {"model_name_or_path": model, "reward_model_name_or_path": reward_model}
        models = {key: folder_of(parent, name, max_position_embeddings=32768) for key, name in names.items() if name}
        if not reward_model and "reward_funcs" in schema.model_fields:
            models["reward_funcs"] = "a:b"
        return Planner(load_config(schema, models, settings), place, mean_completion=mean_completion)

    return of
