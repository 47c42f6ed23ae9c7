"""YAML as a tree of text with line numbers.

No value is given a type here. YAML 1.1 would read `no` as false, `010` as 8 and `1:30` as 90, so the
setting's own type decides instead.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass

import yaml

from torchpass_launcher.wording import quoted, shortened

_STANDARD_TAG = "tag:yaml.org,2002:"
_HARMLESS_TAGS = {_STANDARD_TAG + name for name in ("str", "int", "float", "bool", "null", "seq", "map")}
_NULLS = ("", "~", "null", "Null", "NULL")
_MERGE_KEY = "<<"
_INDENT_OF_NOTHING = re.compile(rb"(?m)^[ \t]+(?=#|\r?$)")
"""Before a comment or the line's end. YAML allows tabs there, and PyYAML does not."""
_DEEPEST = 20
_LARGEST_EXPANSION = 2**20
_NO_BREAK_SPACE = "\xa0"


class Problem(Exception):
    """A fault at a line of the file being read. The text names the cause and the way out."""

    def __init__(self, line: int, text: str, key: str = "") -> None:
        super().__init__(f"{shortened(key)}: {text}" if key else text)
        self.line = line


class UnknownKey(Problem):
    """It may be a newer release's, unless it looks like a slip in one of ours."""

    def __init__(self, line: int, text: str, key: str, is_slip: bool) -> None:
        super().__init__(line, text, key)
        self.is_slip = is_slip


@dataclass(frozen=True)
class Scalar:
    line: int
    text: str
    bare: bool
    # An unquoted list item with only a comma before it, as `b` is in `[a,b]`.
    follows_tight_comma: bool = False


@dataclass(frozen=True)
class Sequence:
    line: int
    items: list[Node]


@dataclass(frozen=True)
class Entry:
    line: int
    value: Node


@dataclass(frozen=True)
class Mapping:
    line: int
    entries: dict[str, Entry]


Node = Scalar | Sequence | Mapping


def is_null(node: Node) -> bool:
    return isinstance(node, Scalar) and node.bare and node.text in _NULLS


def dotted(parent: str, name: str) -> str:
    return f"{parent}.{name}" if parent else name


def parse(data: bytes) -> Node:
    """The file's one document, which is null if the file is empty."""
    try:
        return _TreeBuilder(data).document()
    except yaml.reader.ReaderError as error:
        raise Problem(
            data.count(b"\n", 0, error.position) + 1,
            "this line holds a byte that is not text. Check that this is a YAML file, saved as UTF-8.",
        ) from None
    except yaml.MarkedYAMLError as error:
        found, opened = error.problem_mark, error.context_mark
        assert found is not None
        # An unclosed quote or bracket, or a missing colon, is noticed only on a later line.
        mark = opened if opened is not None and "block" not in (error.context or "") else found
        line = b"".join(data.splitlines()[mark.line : mark.line + 1]).decode(errors="replace")
        raise Problem(
            mark.line + 1,
            f"not valid YAML at {quoted(line.rstrip().lstrip(' '))}: {shortened(error.problem or '')}. "
            "Indent with plain spaces, and check the colons, quotes and brackets here and on the line above.",
        ) from None


class _TreeBuilder:
    def __init__(self, data: bytes) -> None:
        # libyaml's parser, since the one in Python refuses a tab before a value or a comment.
        data = _INDENT_OF_NOTHING.sub(lambda indent: b" " * len(indent[0]), data)
        self._events: Iterator[yaml.Event] = yaml.parse(data, yaml.CBaseLoader)
        self._last_end = 0
        self._anchors: dict[str, tuple[Node, int]] = {}
        # In characters, as if every alias were written out.
        self._expansion = 0

    def document(self) -> Node:
        root: Node = Scalar(1, "", bare=True)
        while not isinstance(event := next(self._events), yaml.StreamEndEvent):
            if not isinstance(event, yaml.DocumentStartEvent):
                continue
            node = self._node(next(self._events), "", 0)
            if is_null(node):
                continue
            if not is_null(root):
                raise Problem(_line(event), 'a second YAML document starts here. Remove the "---" line.')
            root = node
        return root

    def _node(self, event: yaml.Event, key: str, depth: int) -> Node:
        if isinstance(event, yaml.AliasEvent):
            return self._alias(event, key)
        assert isinstance(event, yaml.ScalarEvent | yaml.CollectionStartEvent)
        if event.tag is not None and event.tag not in _HARMLESS_TAGS:
            tag = quoted(event.tag.replace(_STANDARD_TAG, "!!"))
            raise Problem(_line(event), f"the YAML tag {tag} is not allowed. Remove it, or quote it.", key)
        if depth > _DEEPEST:
            raise Problem(_line(event), "nested far deeper than any setting. Check the brackets.", key)
        before = self._expansion
        self._expansion += 1
        node: Node
        if isinstance(event, yaml.ScalarEvent):
            node = self._scalar(event, key)
        elif isinstance(event, yaml.SequenceStartEvent):
            node = Sequence(_line(event), self._items(key, depth + 1))
        else:
            node = Mapping(_line(event), self._entries(key, depth + 1))
        if event.anchor is not None:
            self._anchors[event.anchor] = node, self._expansion - before
        return node

    def _alias(self, event: yaml.AliasEvent, key: str) -> Node:
        if event.anchor not in self._anchors:
            alias = quoted(f"*{event.anchor}")
            raise Problem(_line(event), f"{alias} refers to no value above it. Quote it if it is text.", key)
        node, size = self._anchors[event.anchor]
        self._expansion += size
        if self._expansion > _LARGEST_EXPANSION:
            raise Problem(_line(event), "the aliases expand to over 1 MiB. Write the values out.", key)
        return node

    def _scalar(self, event: yaml.ScalarEvent, key: str) -> Scalar:
        assert event.start_mark is not None and event.end_mark is not None
        self._expansion += len(event.value)
        bare = not event.style and event.tag != _STANDARD_TAG + "str"
        if bare and _NO_BREAK_SPACE in event.value:
            raise Problem(
                _line(event), "a no-break space, as in copied text. Type a plain space instead.", key
            )
        tight, self._last_end = bare and event.start_mark.index == self._last_end + 1, event.end_mark.index
        return Scalar(_line(event), event.value, bare, tight)

    def _items(self, key: str, depth: int) -> list[Node]:
        items: list[Node] = []
        while not isinstance(event := next(self._events), yaml.SequenceEndEvent):
            items.append(self._node(event, f"{key}[{len(items)}]", depth))
        return items

    def _entries(self, parent: str, depth: int) -> dict[str, Entry]:
        entries: dict[str, Entry] = {}
        while not isinstance(event := next(self._events), yaml.MappingEndEvent):
            line, name = _line(event), self._node(event, parent, depth)
            if not isinstance(name, Scalar):
                raise Problem(line, "a key must be a word. Fill in or quote what is in brackets.", parent)
            key = dotted(parent, name.text)
            if name.text in entries:
                raise Problem(line, f"duplicate key, first on line {entries[name.text].line}. Keep one.", key)
            entries[name.text] = Entry(line, self._node(next(self._events), key, depth))
        merge = entries.pop(_MERGE_KEY, None)
        return entries if merge is None else _inherited(merge, parent) | entries


def _inherited(merge: Entry, key: str) -> dict[str, Entry]:
    entries: dict[str, Entry] = {}
    for source in merge.value.items if isinstance(merge.value, Sequence) else [merge.value]:
        if not isinstance(source, Mapping):
            raise Problem(merge.line, f'"{_MERGE_KEY}" merges keys. Give it an alias of a mapping.', key)
        entries = source.entries | entries
    return entries


def _line(event: yaml.Event) -> int:
    assert event.start_mark is not None
    return event.start_mark.line + 1
