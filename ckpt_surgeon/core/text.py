"""Text as users have it: one plain file, or JSON Lines with a `text` or chat `messages` on each line."""

import json
from contextlib import suppress
from hashlib import sha256
from pathlib import Path
from typing import Any, NamedTuple

from ckpt_surgeon.core.names import some
from ckpt_surgeon.errors import SurgeonError
from ckpt_surgeon.units import counted

_JSON_SUFFIXES = (".jsonl", ".ndjson")
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}


class Chat(NamedTuple):
    messages: list[dict[str, Any]]
    tools: list[Any] | None = None
    line: int = 0


Document = str | Chat


class Text(NamedTuple):
    name: str  # for messages
    documents: list[Document]
    is_default: bool = False
    warning: str | None = None
    sha256: str = ""  # of the file, as UTF-8 without a byte order mark or carriage returns

    @property
    def chats(self) -> int:
        return sum(isinstance(document, Chat) for document in self.documents)

    @property
    def read_as(self) -> str:
        counts = {"plain document": len(self.documents) - self.chats, "chat": self.chats}
        return " and ".join(counted(count, kind) for kind, count in counts.items() if count)


def read_text(path: Path) -> Text:
    try:
        content = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise SurgeonError(f"{path} is not UTF-8 text (byte {error.start:,}). Save it as UTF-8.") from None
    if "\0" in content:
        raise SurgeonError(f"{path} is not UTF-8 text: it holds zero bytes. Save it as UTF-8.")
    return _parsed(content, path)._replace(sha256=sha256(content.encode()).hexdigest())


def _parsed(content: str, path: Path) -> Text:
    # Not splitlines(), which also cuts at separators that JSON allows inside a string.
    lines = [(number, line) for number, line in enumerate(content.split("\n"), 1) if line.strip()]
    if path.suffix.lower() in _JSON_SUFFIXES or (lines and _is_record(lines[0][1])):
        return Text(str(path), [_document(line, number, path) for number, line in lines])
    if path.suffix.lower() == ".json":
        advice = 'To use its records, write one object with "text" or "messages" on each line.'
        return Text(str(path), [content], warning=f"{path} is read as plain text, with its JSON syntax. {advice}")
    return Text(str(path), [content])


def _is_record(line: str) -> bool:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError):
        return False
    return isinstance(record, dict) and ("text" in record or _messages_of(record) is not None)


def _messages_of(record: dict[str, Any]) -> Any:
    """None if it is no chat. Training data often has ShareGPT's or Alpaca's keys."""
    if record.get("messages") is not None or "text" in record:
        return record.get("messages")
    if isinstance(turns := record.get("conversations"), list):
        return [_from_sharegpt(turn) if isinstance(turn, dict) and "from" in turn else turn for turn in turns]
    if "instruction" in record and "output" in record:
        question = "\n\n".join(str(record[key]) for key in ("instruction", "input") if record.get(key))
        return [{"role": "user", "content": question}, {"role": "assistant", "content": record["output"]}]
    return None


def _from_sharegpt(turn: dict[str, Any]) -> dict[str, Any]:
    return {"role": _SHAREGPT_ROLES.get(str(turn["from"]), turn["from"]), "content": turn.get("value")}


def _document(line: str, number: int, path: Path) -> Document:
    where = f"{path}, line {number:,}"
    try:
        record = json.loads(line)
        json.dumps(record, ensure_ascii=False).encode()
    except UnicodeEncodeError:
        raise SurgeonError(f"{where} holds half of a surrogate pair, which is no character.") from None
    except (ValueError, RecursionError) as error:
        reason = getattr(error, "msg", "it is nested too deeply").removesuffix(" at").removesuffix(" starting")
        raise SurgeonError(f"{where} is not JSON: {reason}. JSON Lines has one whole object on each line.") from None
    fields = record if isinstance(record, dict) else {}
    if (messages := _messages_of(fields)) is not None:
        if not isinstance(messages, list) or not messages or not all(map(_is_message, messages)):
            raise SurgeonError(f'{where}: "messages" must be a list of objects with a "role" and a "content".')
        for message in messages:
            _parse_tool_arguments(message)
        return Chat(messages, fields.get("tools") or None, number)
    if not isinstance(fields.get("text"), str):
        found = f" Its keys are {some(list(fields))}." if fields else ""
        raise SurgeonError(f'{where} must be an object with a "text" string or a "messages" list.{found}')
    return str(fields["text"])


def _parse_tool_arguments(message: dict[str, Any]) -> None:
    """OpenAI's format holds a call's arguments as JSON text. Templates expect an object, which vLLM makes of it too."""
    calls = message.get("tool_calls")
    for call in calls if isinstance(calls, list) else ():
        # A call of another form stays as it is, for the template to take or refuse.
        with suppress(KeyError, TypeError, ValueError, RecursionError):
            function = call["function"]
            function["arguments"] = json.loads(function["arguments"] or "{}")


def _is_message(message: object) -> bool:
    if not isinstance(message, dict) or not isinstance(message.get("role"), str):
        return False
    return isinstance(message.get("content"), str | list) or "tool_calls" in message
