"""Records to rows of a fixed width, for the tasks that don't read one stream of text."""

from ...common.plugins import import_plugin, is_plugin_name
from ...configs import RunConfig
from .base import Examples
from .conversations import Conversations
from .labelled import Images, LabelledTexts, has_images
from .preferences import Preferences
from .prompts import Prompts

__all__ = ["Examples", "examples_class"]


def examples_class(config: RunConfig) -> type[Examples] | None:
    name = config.task.name
    if config.task.on_policy:
        return Prompts
    reads = import_plugin(name, "task.name").reads if is_plugin_name(name) else name
    if not isinstance(reads, str):
        return reads
    reads = "sft" if config.task.learns_from == "chats" else reads
    labelled = Images if has_images(config) else LabelledTexts
    return {"sft": Conversations, "dpo": Preferences, "classify": labelled}.get(reads)
