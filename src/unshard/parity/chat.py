"""The chat templates: conversations have to become the same text as with the source's."""

from collections.abc import Mapping
from typing import Any

from unshard.parity.comparison import Comparison

CHAT = "the chat template"
_QUESTION = {"role": "user", "content": " Hello, world!\n"}
_DIALOGUE = [_QUESTION, {"role": "assistant", "content": "Good day. "}, _QUESTION]
_TOOL = {
    "type": "function",
    "function": {"name": "now", "description": "The time.", "parameters": {"type": "object"}},
}
_CALL = {"type": "function", "id": "abcdefghi", "function": {"name": "now", "arguments": {}}}
_CONVERSATIONS: dict[str, dict[str, Any]] = {
    "a question": {"conversation": [_QUESTION]},
    "a dialogue": {"conversation": _DIALOGUE},
    "an answer": {"conversation": _DIALOGUE[:2], "add_generation_prompt": False},
    "a system prompt": {"conversation": [{"role": "system", "content": "Be brief."}, *_DIALOGUE]},
    "a tool call": {
        "conversation": [
            _QUESTION,
            {"role": "assistant", "content": "", "tool_calls": [_CALL]},
            {"role": "tool", "tool_call_id": _CALL["id"], "content": "12:00"},
        ],
        "tools": [_TOOL],
    },
}


def check(comparison: Comparison, wanted: Mapping[str, Any], tokenizer: Any) -> None:
    found = tokenizer.chat_template or {}
    found = found if isinstance(found, dict) else {"default": found}
    if found.keys() - wanted.keys():
        comparison.notes.append("The folder has a chat template that the source does not.")
    for name, template in wanted.items():
        fault = "" if name in found else "the folder lacks it"
        if not fault and str(found[name]).splitlines() != str(template).splitlines():
            fault = _first_difference(tokenizer, found[name], template)
            if not fault:
                comparison.notes.append(
                    f"The {name} chat template is worded otherwise than the source's. It gave the "
                    f"same text for {len(_CONVERSATIONS)} conversations."
                )
        comparison.state(CHAT, f"the {name} one", fault)


def _first_difference(tokenizer: Any, found: str, wanted: str) -> str:
    for title, conversation in _CONVERSATIONS.items():
        mine, theirs = (_render(tokenizer, template, conversation) for template in (found, wanted))
        if theirs is not None and mine != theirs:
            return f"{title} becomes {mine!r:.120}, where the source gives {theirs!r:.120}"
    can_render = any(_render(tokenizer, wanted, c) is not None for c in _CONVERSATIONS.values())
    return "" if can_render else "it is not the source's"


def _render(tokenizer: Any, template: str, conversation: dict[str, Any]) -> str | None:
    """Transformers runs templates in a sandbox. Many raise for a role that they do not take."""
    options = {"add_generation_prompt": True, "tokenize": False} | conversation
    try:
        return str(tokenizer.apply_chat_template(chat_template=template, **options))
    except Exception:
        return None
