"""A prompt as users give it, as tokens."""

from functools import cached_property
from typing import Any

from ..tokenizer import Tokenizer
from .chat import Chat
from .messages import MEDIA, holds_messages, read_messages
from .template import Refused
from .tools import read_tools


class PromptEncoder:
    def __init__(self, tokenizer: Tokenizer, template: str | None = None) -> None:
        self._tokenizer, self._template = tokenizer, template or tokenizer.settings.get("chat_template")

    def encode(self, prompt: Any, chat: bool = False, /, **variables: Any) -> list[int]:
        """Of text, or of messages with the start of the reply. `chat`, or a variable for the template such as
        `tools`, makes text a user's turn. A ValueError says what is wrong with it.
        """
        if isinstance(prompt, str) and not (chat or variables.get("tools")):
            if unused := variables.keys() - {"tools"}:
                raise ValueError(
                    f"{min(unused)} is for a chat template, and this is plain text. Give messages."
                )
            return self._tokenizer.encode(prompt).tolist() or [self._tokenizer.eos_id]
        return self._tokenizer.encode_chat([self.render(prompt, **variables)])[0].tolist()

    def render(self, prompt: Any, /, tools: Any = None, **variables: Any) -> str:
        if isinstance(prompt, str):
            prompt = [{"role": "user", "content": prompt}]
        if not holds_messages(prompt):
            raise ValueError(f"it is neither text nor a list of messages, but {prompt!r:.60}.")
        messages, tools = read_messages(prompt, "prompt"), read_tools(tools, "tools")
        if any(each.get(MEDIA) for each in messages):
            raise ValueError("it holds an image, audio or file, and only text can be read. Leave that out.")
        chat = self._tool_chat if tools else self._chat
        unknown = variables.keys() - chat.template.variables
        if unknown := unknown | ({"tools"} if tools and not chat.template.reads_tools else set()):
            raise ValueError(
                f"the chat template has no {min(unknown)}. Leave that out, or use another template."
            )
        try:
            variables["tools"] = chat.dialect.tools(tools) or None
            return chat.template.render(chat.dialect.messages(messages), variables, True)
        except Refused as objection:
            raise ValueError(f"it meets {objection}. Change it, or give plain text.") from None

    @cached_property
    def _chat(self) -> Chat:
        if not self._template:
            raise ValueError(
                "a chat needs a chat template, and this model has none. Give plain text, without --chat."
            )
        return Chat(self._tokenizer, self._template)

    @cached_property
    def _tool_chat(self) -> Chat:
        own = self._tokenizer.settings.get("chat_templates", {}).get("tool_use")
        return Chat(self._tokenizer, own) if own else self._chat
