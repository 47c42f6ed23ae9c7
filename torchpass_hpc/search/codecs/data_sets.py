"""The Arrow tables under Hugging Face data sets. They never change, so each is described only once.

One from the set-up is compared, not carried. A later one is rebuilt: from the set-up's tables for the columns
that it shares with them, and from a copy for the others.
"""

import importlib
import os
import pickle
import tempfile
import weakref
from typing import Any, NamedTuple

import xxhash

from torchpass_hpc.search.codecs.base import Codec
from torchpass_hpc.search.graph.decoder import Decoder
from torchpass_hpc.search.graph.encoder import Encoder
from torchpass_hpc.search.graph.naming import Unserializable
from torchpass_hpc.search.graph.nodes import MISSING, Node

_MOST_COPIED_FROM_FILE = 64 << 20


class _Description(NamedTuple):
    name: str
    """A checksum for a table from the set-up, and a random name for a later one."""
    recipe: Any
    bases: list[Any]
    """The set-up's tables that the recipe uses."""


_from_setup: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_descriptions: dict[int, _Description] = {}


class Table(Codec):
    def encode(self, thing: Any, encoder: Encoder) -> Node:
        if encoder.is_setup:
            _from_setup[id(thing)] = thing
        if not encoder.has_contents:
            return Node("table", "Table")
        if id(thing) not in _descriptions:
            _remember(thing, _describe(thing, encoder))
        name, recipe, bases = _descriptions[id(thing)]
        return Node("table", "Table", name, items=encoder.values(bases), recipe=recipe)

    def obtain(self, node: Node, live: Any, decoder: Decoder) -> Any:
        known = _descriptions.get(id(live))
        if known and known.name == node.data:
            return live
        if node.recipe is None:
            if live is MISSING or _checksum(live) != node.data:
                raise Unserializable(
                    "has other rows here than in the job's set-up",
                    "have the set-up make it the same every time, with a seed",
                )
            return live
        bases = list(map(decoder.complete, node.items))
        table = _build(node.recipe, bases)
        _remember(table, _Description(node.data, node.recipe, bases))
        return table


def _remember(table: Any, description: _Description) -> None:
    _descriptions[id(table)] = description
    weakref.finalize(table, _descriptions.pop, id(table), None)


def _describe(table: Any, encoder: Encoder) -> _Description:
    if encoder.is_from_setup(table):
        return _Description(_checksum(table), None, [])
    candidates = [each for each in _from_setup.values() if encoder.is_from_setup(each)]
    bases: list[Any] = []
    return _Description(os.urandom(8).hex(), _recipe(table, candidates, bases), bases)


def _checksum(table: Any) -> str:
    """Of every row, unless the table is a large file, which lies outside the process."""
    if hasattr(table, "blocks"):
        return " ".join(_checksum(block) for row in table.blocks for block in row)
    checksum = xxhash.xxh3_128(f"{table.num_rows} {table.column_names}".encode())
    is_row_order = table.column_names == ["indices"]
    if hasattr(table, "path") and table.nbytes > _MOST_COPIED_FROM_FILE and not is_row_order:
        checksum.update(repr([replay for replay in table.replays if replay[0] == "slice"]).encode())
    else:
        for batch in table.to_batches():
            checksum.update(batch.serialize())
    return checksum.hexdigest()


def _recipe(table: Any, candidates: list[Any], bases: list[Any]) -> tuple[Any, ...]:
    """Adds to `bases` those of the `candidates` that it uses."""
    if hasattr(table, "blocks"):
        blocks = [[_recipe(block, candidates, bases) for block in row] for row in table.blocks]
        return "joined", table.schema, blocks
    places = [_find(column, candidates, bases) for column in table.columns]
    own = table.table.select([number for number, place in enumerate(places) if place is None])
    file = (table.path, table.replays) if hasattr(table, "path") else None
    if file and own.nbytes > _MOST_COPIED_FROM_FILE and not file[0].startswith(tempfile.gettempdir()):
        return "file", pickle.dumps(table)
    arrow = importlib.import_module("pyarrow")
    sink = arrow.BufferOutputStream()
    with arrow.ipc.new_stream(sink, own.schema) as stream:  # A pickle would hold all that it is a slice of.
        stream.write_table(own)
    return "columns", table.schema, table.num_rows, places, sink.getvalue().to_pybytes(), file


def _find(column: Any, candidates: list[Any], bases: list[Any]) -> tuple[int, int, int] | None:
    """The base, its column and the row from which that has the same memory."""
    if not (memory := _memory(column)):
        return None
    for base in candidates:
        for number, whole in enumerate(base.columns):
            start = _start(whole, *memory[0][:2]) if whole.type == column.type else None
            if start is not None and _memory(whole.slice(start, len(column))) == memory:
                if not any(base is each for each in bases):
                    bases.append(base)
                return [base is each for each in bases].index(True), number, start
    return None


def _start(column: Any, addresses: list[int], offset: int) -> int | None:
    row = 0
    for own_addresses, own_offset, length in _memory(column):
        if own_addresses == addresses and own_offset <= offset < own_offset + length:
            return row + offset - own_offset
        row += length
    return None


def _memory(column: Any) -> list[tuple[list[int], int, int]]:
    return [
        ([buffer.address for buffer in chunk.buffers() if buffer is not None], chunk.offset, len(chunk))
        for chunk in column.chunks
        if len(chunk)
    ]


def _build(recipe: tuple[Any, ...], bases: list[Any]) -> Any:
    arrow, tables = importlib.import_module("pyarrow"), importlib.import_module("datasets.table")
    if recipe[0] == "file":
        return pickle.loads(recipe[1])
    if recipe[0] == "joined":
        joined = object.__new__(tables.ConcatenationTable)
        blocks = [[_build(block, bases) for block in row] for row in recipe[2]]
        joined.__setstate__({"blocks": blocks, "schema": recipe[1]})
        return joined
    _, schema, rows, places, copied, file = recipe
    own = iter(arrow.ipc.open_stream(copied).read_all().columns)
    columns = [
        bases[place[0]].column(place[1]).slice(place[2], rows) if place else next(own) for place in places
    ]
    table = arrow.Table.from_arrays(columns, schema=schema)
    # `map` looks for its cache beside the file.
    if file and os.path.exists(file[0]):
        return tables.MemoryMappedTable(table, *file)
    return tables.InMemoryTable(table)
