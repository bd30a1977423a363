"""What tool workers are built from, and the checks on a job's episodes before any starts."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from transformers import PreTrainedTokenizerBase

from rloom.config.generation import GeneratingConfig
from rloom.data.tokenization import load_tokenizer
from rloom.episodes.chat import EpisodeChat, prepare_template
from rloom.episodes.toolbox import Toolbox
from rloom.errors import UserError

_OBSERVATION_TOKENS = 1024


@dataclass(frozen=True)
class EpisodeSetup:
    """The tools, the limits and the chat template of one policy's episodes."""

    config: GeneratingConfig
    toolbox: Toolbox
    tokenizer_places: list[tuple[str, str | None]]
    chat_template: Any
    response_template: Any
    stop_ids: tuple[int, ...]
    longest_prompt: int = 0  # in tokens, with what an environment may add

    @classmethod
    def of(
        cls,
        config: GeneratingConfig,
        toolbox: Toolbox,
        tokenizer: PreTrainedTokenizerBase,
        places: list[tuple[str, str | None]],
        stop_ids: Sequence[int],
    ) -> "EpisodeSetup":
        """Check the chat template, and find the tokens at which a turn ends."""
        stops = prepare_template(tokenizer, config, toolbox, stop_ids)
        return cls(
            config, toolbox, places, tokenizer.chat_template, getattr(tokenizer, "response_template", None), stops
        )

    def for_prompts(self, longest: int, limit: int | None) -> "EpisodeSetup":
        """Return the setup for data with this `longest` prompt, under this `limit` on prompts, both in tokens."""
        if self.toolbox.environments:  # memory is planned for this, so it cannot simply be the model's context
            longest = self.config.max_prompt_length or longest + _OBSERVATION_TOKENS
        return replace(self, longest_prompt=min(longest, limit or longest))

    def chat(self) -> EpisodeChat:
        tokenizer = load_tokenizer(self.tokenizer_places, self.config.trust_remote_code)
        tokenizer.chat_template, tokenizer.response_template = self.chat_template, self.response_template
        return EpisodeChat(tokenizer, self.config, self.stop_ids)


def load_toolbox(config: GeneratingConfig, needs_reward: bool = True) -> Toolbox | None:
    """Import and check a job's tools and environments. Returns None if it has none."""
    if not config.has_episodes:
        return None
    toolbox = Toolbox.of(config)
    if needs_reward and not (config.reward_count or toolbox.reward_names):
        raise UserError("There is no reward. Give the environment a `get_reward`, or set `reward_funcs`.")
    return toolbox
