"""The usual shapes of a training record, as plain documents and as chats in the form that templates take."""

import ast
import json
import re
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from ckpt_surgeon.core.names import some
from ckpt_surgeon.core.text import Chat, Document
from ckpt_surgeon.errors import SurgeonError

Message = dict[str, Any]

_TURNS = ("messages", "conversations", "conversation", "chat")
_TEXTS = ("text", "content")
_SYSTEM = ("system", "system_prompt")
# A record may have several of these, which are joined in this order.
_QUESTIONS = ("instruction", "prompt", "question", "query", "problem", "input", "context")
_REPLIES = ("output", "completion", "response", "solution", "answer")
_PAIR = ("chosen", "rejected")
_TOOLS = ("tools", "functions")
_FIELDS = {*_TURNS, *_TEXTS, *_SYSTEM, *_QUESTIONS, *_REPLIES, *_PAIR, *_TOOLS, "history"}
_ROLES = {
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "bot", "model", "ai"), "assistant"),
    **dict.fromkeys(("observation", "function", "function_response", "tool_response"), "tool"),
}
_CALLING_ROLES = ("function_call", "tool_call")
_SPEAKERS = "|".join((*_ROLES, *_CALLING_ROLES, "system", "user", "assistant", "tool"))
# By the speaker, since a reply such as {"from": "Paris", "value": 3} is no turn.
_TURN = re.compile(rf"""["'](role|from)["']\s*:\s*["']({_SPEAKERS})["']""", re.I)
_TURN_CONTENT = re.compile(r"""["'](content|value|tool_calls)["']\s*:""")
_EXPECTED = (
    'must be an object with a "text", "messages", "conversations", "instruction" and "output", '
    '"prompt" and "completion", or "chosen" and "rejected"'
)
# These belong to a sample, however short they are.
_UNREAD = ("choices", "options", "reasoning", "rationale", "explanation")
_WORDS_OF_PROSE = 12  # A field with more is no label or id.


def is_field(name: object) -> bool:
    return _normal(name) in _FIELDS


def is_turn(value: Any) -> bool:
    has_role = isinstance(value, dict) and isinstance(value.get("role") or value.get("from"), str)
    return has_role and any(key in value for key in ("content", "value", "tool_calls", "function_call"))


def quoted(names: Iterable[str]) -> str:
    return some([f"{name!r:.40}" for name in names], 8)


def documents_of(record: Any, where: str, unread: set[str]) -> list[Document]:
    """One document, two for a preference pair, or none for an empty record. Other fields of text go to `unread`."""
    if isinstance(record, str):
        record = {"text": record}
    elif isinstance(record, list) and all(map(is_turn, record)):
        record = {"messages": record}
    elif not isinstance(record, dict):
        raise SurgeonError(f"{where} {_EXPECTED}.")
    names = list(map(_normal, record))
    # A table cannot tell an absent field from an empty one.
    fields = {name: value for name, value in zip(names, record.values(), strict=True) if value not in (None, "", [])}
    if all(isinstance(value, str) and value.isspace() for value in fields.values()) and "text" not in fields:
        return []
    try:
        documents = _take_documents(fields, names, where)
    except ValueError as error:
        raise SurgeonError(f"{where}: {error}.") from None
    except RecursionError:
        raise SurgeonError(f"{where} is nested too deeply.") from None
    unread.update(name for name, value in fields.items() if name in (*_FIELDS, *_UNREAD) or _is_prose(value))
    return documents


def _take_documents(fields: dict[str, Any], names: list[str], where: str) -> list[Document]:
    """The documents of a record. The fields that are read are removed from `fields`."""
    is_chat = any(name in fields for name in _TURNS)
    has_question = any(name in names for name in _QUESTIONS)
    replies = _take(fields, _PAIR)
    is_pair = bool(replies)
    if not is_pair and (answers := _take(fields, _REPLIES)):
        replies = answers[:1] if _holds_turns(answers[0]) else [_joined(answers)]
    text = None if is_chat or is_turn(fields) else next(iter(_take(fields, _TEXTS)), None)
    if text is not None:
        if not isinstance(text, str | int | float):
            raise ValueError(f"its text must be a string, and is a {type(text).__name__}")
        # Datasets often hold the formatted record beside its parts.
        if not (has_question and replies) or all(_joined([reply]).strip() in str(text) for reply in replies):
            _take(fields, [name for name, value in fields.items() if _joined([value]).strip() in str(text)])
            return [str(text)]

    questions = [] if is_chat else [*_take(fields, _QUESTIONS), *filter(None, [text])]
    is_answered = is_pair or any(name in names for name in _REPLIES)
    if not (is_chat or is_pair or (has_question and is_answered)):
        if any(name in names for name in (*_TURNS, *_TEXTS)) and not (questions or replies or is_turn(fields)):
            return []
        raise SurgeonError(f"{where} {_EXPECTED}. Its fields are {quoted(names)}.")
    if not (is_chat or questions or any(map(_holds_turns, replies))):
        return [_joined([reply]) for reply in replies]

    system = [{"role": "system", "content": _joined([each])} for each in _take(fields, _SYSTEM)]
    opening = [turn for each in _take(fields, ["history"]) for turn in _history(each)]
    if is_chat:
        opening += _messages(fields.pop(next(name for name in _TURNS if name in fields)))
        _take(fields, [name for name in _QUESTIONS if any(fields.get(name) == m["content"] for m in opening)])
    elif questions:
        opening += _turns("user", questions[0] if len(questions) == 1 else _joined(questions))
    tools = [_tool(tool) for each in _take(fields, _TOOLS) for tool in _listed(_decoded(each))]
    is_completion = "completion" in names and not (is_chat or system or any(map(_holds_turns, questions + replies)))

    chats: list[Document] = []
    for reply in replies or [None]:
        messages = _continued(opening, [] if reply is None else _turns("assistant", reply))
        if not any(message["role"] == "system" for message in messages):
            messages = system + messages
        plain = "".join(message["content"] for message in messages) if is_completion else None
        chats.append(Chat(messages, tools or None, where, plain))
    return chats


def _continued(opening: list[Message], reply: list[Message]) -> list[Message]:
    """The chat with its reply. The reply may repeat the chat that leads to it, or may end that chat already."""
    if reply and reply[0]["role"] in ("system", "user"):
        if reply[0] in opening:
            return opening[: opening.index(reply[0])] + reply
        return [turn for turn in opening if turn["role"] == "system" != reply[0]["role"]] + reply
    if reply and opening and opening[-1] == reply[-1]:
        return opening
    return opening + reply


def _history(value: Any) -> list[Message]:
    """The earlier turns of a chat. Alpaca's history is a list of questions, each with its answer."""
    if _holds_turns(value):
        return _messages(value)
    pairs = _listed(_decoded(value))
    if not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        raise ValueError("its history must be a list of pairs, each a question and its answer")
    return [turn for question, answer in pairs for turn in _turns("user", question) + _turns("assistant", answer)]


def _turns(role: str, value: Any) -> list[Message]:
    return _messages(value) if _holds_turns(value) else [{"role": role, "content": _joined([value])}]


def _holds_turns(value: Any) -> bool:
    """Whether it is meant as one turn or a list of them, although a cell may hold it in a form that cannot be read."""
    first = str(_listed(value)[0]).lstrip() if value else ""
    if not (first.startswith(("[", "{")) and _TURN.search(first) and _TURN_CONTENT.search(first)):
        return False
    turn = _decoded(_listed(_decoded(value))[0])
    return is_turn(turn) or isinstance(turn, str)


def _messages(value: Any) -> list[Message]:
    turns = [_decoded(turn) for turn in _listed(_decoded(value))]
    for turn in turns or [None]:
        if not is_turn(turn):
            found = f"One has the fields {quoted(turn)}" if isinstance(turn, dict) else "In a cell, it must be JSON"
            raise ValueError(f'"messages" must be a list of objects with a "role" and a "content". {found}')
    return list(map(_message, turns))


def _message(turn: Message) -> Message:
    message = {key: value for key, value in turn.items() if key not in ("from", "value", "function_call", "tool_calls")}
    role = _normal(turn.get("role") or turn["from"])
    content, calls = turn.get("content", turn.get("value", "")), turn.get("tool_calls") or turn.get("function_call")
    if role in _CALLING_ROLES:
        role, content, calls = "assistant", "", content
    parts = _listed(content)
    if not all(isinstance(part, dict) and "type" in part for part in parts):
        content = _joined([content])
    elif all(part["type"] == "text" for part in parts):
        # Many templates take only a string. vLLM joins the parts for them in the same way.
        content = "\n".join(str(part.get("text", "")) for part in parts)
    message |= {"role": _ROLES.get(role, role), "content": content}
    if calls:
        message["tool_calls"] = [_call(call) for call in _listed(_decoded(calls))]
    return message


def _call(value: Any) -> dict[str, Any]:
    """A tool call with its arguments as an object, as templates expect. OpenAI's format holds them as JSON text."""
    call = _tool(value)
    if isinstance(function := call.get("function"), dict):
        return call | {"function": function | {"arguments": _decoded(function.get("arguments") or {})}}
    return call


def _tool(value: Any) -> dict[str, Any]:
    """A tool or a call in OpenAI's envelope, which ShareGPT's lack."""
    tool = _decoded(value)
    if not isinstance(tool, dict):
        raise ValueError("each tool, and each call of one, must be a JSON object")
    return {"type": "function", "function": tool} if "name" in tool and "function" not in tool else tool


def _decoded(value: Any) -> Any:
    """The lists and objects in a value. A table's cell holds them as JSON, or from pandas as Python prints them."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, TypeError, MemoryError):
                return _without_nulls(parse(value.strip()))
    return _without_nulls(value)


def _without_nulls(value: Any) -> Any:
    """The value without keys that are null. Parquet gives each object the keys of all others in its column."""
    if isinstance(value, dict):
        return {str(key): _without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list | tuple) else value


def _take(fields: dict[str, Any], names: Iterable[str]) -> list[Any]:
    return [fields.pop(name) for name in names if name in fields]


def _joined(values: list[Any]) -> str:
    texts = [each if isinstance(each, str) else json.dumps(each, ensure_ascii=False, default=str) for each in values]
    return "\n\n".join(dict.fromkeys(texts))


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _normal(name: object) -> str:
    return str(name).strip().lower()


def _is_prose(value: Any) -> bool:
    if isinstance(value, list | dict):
        return any(map(_is_prose, value.values() if isinstance(value, dict) else value))
    return isinstance(value, str) and value.count(" ") >= _WORDS_OF_PROSE
