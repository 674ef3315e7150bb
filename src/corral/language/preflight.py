"""What a dry run can try without a model or a download."""

from corral.core import registry
from corral.data.records import is_remote
from corral.language.config import LanguageConfig
from corral.language.data.prompt_set import PromptSet
from corral.language.rewards.judge import Reward


def check_without_model(config: LanguageConfig) -> None:
    registry.require_extra_of("language")
    if is_remote(config.data.path) or (config.data.eval_path and is_remote(config.data.eval_path)):
        return
    columns = PromptSet(config.data, config.seed).column_names()
    for entry, label in zip(config.rewards, config.reward_labels(), strict=True):
        if entry.name is not None:
            Reward(label, entry, columns)
