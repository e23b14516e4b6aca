"""The files behind a path or a Hub dataset id, and the records in each.

`datasets` only finds the files on the Hub. Its readers guess types, and make a number of "007" and a time of a date.
"""

import csv
import io
import json
import os
import re
from collections.abc import Iterable, Iterator
from functools import partial
from importlib import import_module
from itertools import chain, islice
from pathlib import Path, PurePath
from typing import IO, Any

from ckpt_surgeon import limits
from ckpt_surgeon.core.names import natural, some
from ckpt_surgeon.core.text import NO_TEXT, OWN_TEXT, Texts
from ckpt_surgeon.errors import SurgeonError
from ckpt_surgeon.storage.paths import all_entries, user_path
from ckpt_surgeon.texts.records import is_field, is_turn, quoted
from ckpt_surgeon.units import size

Location = Path | str  # a string is a Hub dataset id
Records = Iterator[tuple[str, Any]]  # each after its place in the file

PIECE_CHARACTERS = 1 << 14
_HUB_ID = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?:(?::([\w.-]+))?:([\w.-]+))?(?:@(\S+))?", re.ASCII)
_COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".xz": "lzma"}
_FORMATS = {
    **dict.fromkeys((".json", ".jsonl", ".ndjson"), "JSON"),
    **dict.fromkeys((".csv", ".tsv"), "CSV"),
    **dict.fromkeys((".parquet", ".pq"), "Parquet"),
    ".arrow": "Arrow",
    **dict.fromkeys((".txt", ".text", ".md", ".rst"), "text"),
}
_OTHER_STRUCTURES = (".yaml", ".yml", ".xml", ".toml", ".xlsx", ".xls", ".ods", ".zip", ".tar", ".zst", ".pkl")
_READABLE = ".jsonl, .json, .csv, .tsv, .parquet or .arrow, also as .gz, .bz2 or .xz"
# Hidden files, and those that describe a dataset.
_NO_DATA = re.compile(
    r"(^|/)(\.|__|(readme|license)(\.\w+)?$|(dataset_infos?|dataset_dict|state)\.json$|cache-\w+\.arrow$)", re.I
)
_JSON_START = re.compile(r'[\s\[]*[\[{]\s*"')
_JSON_STRING = re.compile(r'"(?:\\.?|[^"\\\n])*"?')
_START_BYTES = 1 << 16  # These show whether a text file holds records.
_DELIMITERS = ",;\t|"
_LINES_ABOVE_HEADER = 20


class Piece(str):
    """A part of a plain document, which is never held whole."""


def locations_of(texts: Texts, folder: Path = Path()) -> tuple[Location, ...]:
    """Tell paths, which are relative to `folder`, from Hub dataset ids."""
    given = [texts] if isinstance(texts, str | os.PathLike) else texts
    if not (isinstance(given, list | tuple) and given and all(isinstance(e, str | os.PathLike) and e for e in given)):
        raise SurgeonError("A text must be a file, a folder or a Hub dataset id, or a list of these.")
    return tuple(
        each if isinstance(each, str) and _is_name(each, folder) else folder / user_path(each) for each in given
    )


def _is_name(text: str, folder: Path) -> bool:
    """Whether it is a Hub id or a keyword, and no path. A mistyped path must not be sent to the Hub."""
    if text in (OWN_TEXT, NO_TEXT):
        return True
    is_file_name = _suffix(text) in (*_FORMATS, *_OTHER_STRUCTURES)
    return bool(_HUB_ID.fullmatch(text)) and not is_file_name and not (folder / text).parent.exists()


def files_of(location: Location, warnings: list[str]) -> list[Location]:
    """The files of a text, as paths or as addresses on the Hub. Files that are left out add to `warnings`."""
    if location in (OWN_TEXT, NO_TEXT):
        raise SurgeonError(f"'{location}' goes only with `calibration`. Give a file of that name as ./{location}.")
    if isinstance(location, str):
        return list(_hub_files(location))
    if not location.exists():
        raise SurgeonError(f"{location}: no such file or folder.")
    if not location.is_dir():
        return [location]
    names = sorted((name for name in all_entries(location) if not _NO_DATA.search(name)), key=natural)
    files: list[Location] = [location / name for name in names if _suffix(name) in _FORMATS]
    if not files:
        raise SurgeonError(f"{location} holds no file that is named as text or records: .txt, .md, {_READABLE}.")
    if others := [name for name in names if _suffix(name) not in _FORMATS]:
        warnings.append(f"In {location}, these are not named as text or records, and are left out: {some(others)}.")
    return files


def _hub_files(dataset: str) -> list[str]:
    match = _HUB_ID.fullmatch(dataset)
    assert match
    name, subset, split, revision = match.groups()
    library = _library("datasets")
    try:
        splits = library.load_dataset_builder(name, subset, revision=revision).config.data_files
    except Exception as error:  # The library raises every kind.
        cause = " ".join(str(error).partition("Example of usage")[0].split())[:400].rstrip(".")
        form = "An id is org/name, org/name:SPLIT or org/name:SUBSET:SPLIT."
        raise SurgeonError(f"{dataset}: no such file or folder. As a Hub dataset: {cause}. {form}") from None
    if not splits:  # It has fallen back on its cache.
        raise SurgeonError(f"{dataset} cannot be read from the Hub now. Give a folder with its files.")
    split = split or (next(iter(splits)) if len(splits) == 1 else "train")
    if split not in splits:
        raise SurgeonError(f"{name} has no split '{split}'. Give {name}:SPLIT with one of {quoted(map(str, splits))}.")
    # A dataset's card chooses the files, and could name those of this machine.
    if not all(file.startswith("hf://datasets/") for file in splits[split]):
        raise SurgeonError(f"{name} names files that are not on the Hub.")
    return list(splits[split])


def contents_of(file: Location) -> Records:
    """The records in a file, or else the pieces of its plain text. Only as much is read as the caller takes."""
    suffix = _suffix(file)
    kind = _FORMATS.get(suffix, "text")
    if suffix in _OTHER_STRUCTURES:
        raise SurgeonError(f"{file}: {suffix} files are not read. Give UTF-8 text, {_READABLE}.")
    compression = _COMPRESSIONS.get(PurePath(file).suffix.lower())
    try:
        with _opened(file) as raw:
            stream = import_module(compression).open(raw) if compression else raw
            yield from _rows(stream, kind) if kind in ("Parquet", "Arrow") else _text_contents(stream, kind)
    except UnicodeDecodeError:
        raise SurgeonError(f"{file} is not UTF-8 text. Save it as UTF-8, or give {_READABLE}.") from None
    except SurgeonError as error:
        raise SurgeonError(f"{file}: {error}") from None
    except Exception as error:  # Each format, compression and connection has its own.
        cause = getattr(error, "strerror", None) or " ".join(str(error).split())[:300].rstrip(".")
        raise SurgeonError(f"{file} cannot be read as {kind}: {cause}.") from None


def _opened(file: Location) -> Any:
    return file.open("rb") if isinstance(file, Path) else _library("huggingface_hub").HfFileSystem().open(file)


def _suffix(file: Location) -> str:
    path = PurePath(str(file).lower())
    return path.with_suffix("").suffix if path.suffix in _COMPRESSIONS else path.suffix


def _library(name: str) -> Any:
    try:
        return import_module(name)
    except ImportError:
        advice = 'In a clone of ckpt-surgeon: pip install ".[eval]"'
        raise SurgeonError(f"Parquet, Arrow and Hub datasets need the eval extra. {advice}") from None


def _rows(stream: IO[bytes], kind: str) -> Records:
    if kind == "Parquet":
        batches = _library("pyarrow.parquet").ParquetFile(stream, buffer_size=1 << 20).iter_batches(256)
    else:
        batches = _library("pyarrow.ipc").open_stream(stream)
    rows = (_unpacked(row, batch.schema) for batch in batches for row in batch.to_pylist())
    return ((f"row {number:,}", row) for number, row in enumerate(rows, 1))


def _unpacked(value: Any, arrow_type: Any) -> Any:
    """The value with its JSON texts parsed. `datasets` stores values of mixed types so, in a type that says it."""
    if isinstance(value, dict):
        return {name: _unpacked(item, arrow_type.field(name).type) for name, item in value.items()}
    if isinstance(value, list) and hasattr(arrow_type, "value_type"):
        return [_unpacked(item, arrow_type.value_type) for item in value]
    return json.loads(value) if value and getattr(arrow_type, "extension_name", "") == "arrow.json" else value


def _text_contents(stream: Any, kind: str) -> Records:
    buffered = io.BufferedReader(stream, _START_BYTES)
    start = buffered.peek().decode("utf-8-sig", "ignore")
    if _JSON_START.match(start) and not (kind == "text" and _has_words_beside_json(start)):
        kind = "JSON"
    elif kind == "text" and _is_table(start):  # Spreadsheets save tables as .txt too.
        kind = "CSV"
    with io.TextIOWrapper(buffered, "utf-8-sig", newline="" if kind == "CSV" else None) as file:
        if kind == "text":
            pieces = map(_without_zeros, iter(partial(file.read, PIECE_CHARACTERS), ""))
            yield from (("", Piece(piece)) for piece in pieces)
            return
        lines = map(_without_zeros, iter(partial(file.readline, limits.TEXT_CHARACTERS), ""))
        yield from _csv_records(lines) if kind == "CSV" else _json_records(lines)


def _has_words_beside_json(start: str) -> bool:
    """Whether a word stands outside all brackets. One inside them is a fault in a record, which must be refused."""
    depth = 0
    for piece in re.findall(r"[\[\]{}]|[^\W\d]+", _JSON_STRING.sub("", start)):
        depth += (piece in "[{") - (piece in "]}")
        if depth <= 0 and piece not in "]}":
            return True
    return False


def _is_table(start: str) -> bool:
    """Whether the first line names fields, and at least half of the rows below it have a cell for each."""
    header = start.partition("\n")[0].partition("\r")[0]
    if _known_columns(header) < 2:
        return False
    rows = csv.reader(io.StringIO(start, newline=""), delimiter=_delimiter(header), skipinitialspace=True)
    wanted, *widths = (len(row) for row in rows if row)
    return 2 * widths.count(wanted) >= len(widths)


def _without_zeros(text: str) -> str:
    if "\0" in text:
        raise SurgeonError("it is not UTF-8 text, since it holds zero bytes. Save it as UTF-8.")
    return text


def _delimiter(header: str) -> str:
    return max(_DELIMITERS, key=header.count)


def _known_columns(line: str) -> int:
    return sum(is_field(cell.strip('" \r\n')) for cell in line.split(_delimiter(line)))


def _csv_records(lines: Iterator[str]) -> Records:
    top = list(islice(lines, _LINES_ABOVE_HEADER))
    filled = [index for index, line in enumerate(top) if line.strip(f"{_DELIMITERS} \r\n")]
    if not filled:
        return
    # Spreadsheets put titles above the header.
    headers = [index for index in filled if _known_columns(top[index]) >= (1 if index == filled[0] else 2)]
    first = (headers or filled)[0]
    top[:first], delimiter = ["\n"] * first, _delimiter(top[first])
    csv.field_size_limit(limits.TEXT_CHARACTERS)
    spaced = f"{delimiter} " in top[first]
    reader = csv.reader(chain(top, lines), delimiter=delimiter, skipinitialspace=spaced, strict=True)
    rows = (row for row in reader if "".join(row).strip())
    try:
        header = next(rows, [])
        if twice := [name for name in header if is_field(name) and header.count(name) > 1]:
            raise csv.Error(f"the column '{twice[0]}' occurs twice")
        for row in rows:
            if row == header:  # where files were joined
                continue
            if len(row) < len(header) or any(row[len(header) :]):
                raise csv.Error(f"it has {len(row)} cells, and the header has {len(header)}: {some(header, 8):.200}")
            yield f"line {reader.line_num:,}", dict(zip(header, row, strict=False))
    except csv.Error as error:
        raise SurgeonError(f"line {reader.line_num:,} is not CSV: {error}.") from None


def _json_records(lines: Iterator[str]) -> Records:
    filled = ((number, line) for number, line in enumerate(lines, 1) if line.strip())
    for index, (number, line) in enumerate(filled):
        if index == 0 and line.rstrip().endswith(("[", "{", ",")):  # One value takes several lines.
            line = _whole(chain([line], lines))
        value = _parsed(line, number)
        if index == 0 and (records := _records_in(value)) is not None:
            yield from ((f"record {number:,}", record) for number, record in enumerate(records, 1))
        else:
            yield f"line {number:,}", value


def _whole(lines: Iterable[str]) -> str:
    text = io.StringIO()
    for line in lines:
        text.write(line)
        if text.tell() > limits.TEXT_CHARACTERS:
            raise SurgeonError(f"it is past the limit of {size(limits.TEXT_CHARACTERS)}. Save it as JSON Lines.")
    return text.getvalue()


def _parsed(text: str, first_line: int) -> Any:
    try:
        return json.loads(text.rstrip().removeprefix("\ufeff"), parse_constant=lambda name: None)
    except (ValueError, RecursionError) as error:
        line = first_line + getattr(error, "lineno", 1) - 1
        reason = getattr(error, "msg", "it is nested too deeply").removesuffix(" at").removesuffix(" starting")
        raise SurgeonError(f"line {line:,} is not JSON: {reason}. Give one array, or one object a line.") from None


def _records_in(value: Any) -> list[Any] | None:
    """The items of an array, which may be wrapped as in {"data": [...]}. None if the value is one record."""
    if isinstance(value, dict) and not any(map(is_field, value)):
        arrays = [each for each in value.values() if isinstance(each, list) and each and isinstance(each[0], dict)]
        value = arrays[0] if len(arrays) == 1 else None
    return value if isinstance(value, list) and not any(map(is_turn, value)) else None
