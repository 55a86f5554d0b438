"""From messages as users spell them, through a model's chat template, to tokens with the assistant's marked."""

from .chat import Chat, stop_ids
from .template import PLAIN_TEMPLATE

__all__ = ["PLAIN_TEMPLATE", "Chat", "stop_ids"]
