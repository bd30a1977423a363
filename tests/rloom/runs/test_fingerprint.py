from rloom.config.inference import ScoreConfig
from rloom.config.loading import load_config
from rloom.rewards.gsm8k import gsm8k_reward
from rloom.runs.fingerprint import fingerprint_of, stored_fingerprint


def test_a_corrected_reward_of_rlooms_own_is_no_change_of_a_run_that_passed_it_from_python():
    now = fingerprint_of(load_config(ScoreConfig, {"reward_funcs": [gsm8k_reward]}))
    released = {"identity": {"reward_funcs": [f"rloom.rewards.gsm8k:gsm8k_reward {'0f' * 12}"]}}
    assert stored_fingerprint(released, "identity", now) == now
