"""Codecs for open files and their descriptors."""

import fcntl
import io
import os
import stat
from typing import Any

from torchpass_hpc import guard
from torchpass_hpc.guard.open_files import path_of
from torchpass_hpc.search.codecs.base import Codec
from torchpass_hpc.search.graph.decoder import Decoder
from torchpass_hpc.search.graph.encoder import Encoder
from torchpass_hpc.search.graph.naming import Unserializable
from torchpass_hpc.search.graph.nodes import MISSING, Node
from torchpass_hpc.search.graph.process_local import names_this_process
from torchpass_hpc.setup.descriptors import Descriptor

_COMPRESSORS = ("gzip", "bz2", "lzma")


class File(Codec):
    """One that is written goes on at its end. One that is read goes on at the same offset."""

    def encode(self, thing: Any, encoder: Encoder) -> Node:
        name, mode = getattr(thing, "name", None), str(getattr(thing, "mode", ""))
        if thing.closed:
            return Node("file", "file", "closed")
        offset = None
        if thing.readable() and thing.seekable() and ("w" not in mode and "a" not in mode):
            try:
                offset = thing.tell()
            except OSError:
                raise Unserializable(
                    "is a text file that is read with `for` or `next`, which hides its offset",
                    "use readline()",
                ) from None
        elif thing.readable() and not thing.writable() and name != "<stdin>":
            raise Unserializable("is a stream that cannot be read again", "read it in the set-up")
        if thing.writable() and type(getattr(thing, "buffer", thing)).__module__ in _COMPRESSORS:
            raise Unserializable(
                "is a compressed file that is kept open, whose compressor's state cannot be seen",
                'open it with "a" for each write',
            )
        if type(thing).__module__ != "_io" or not isinstance(name, str):
            return Node("file", "file", offset)
        path = os.readlink(f"/proc/self/fd/{thing.fileno()}")  # A deleted one must match no other file.
        is_the_jobs = offset is None and not names_this_process(name) and not name.startswith("<")
        return Node(
            "file", "file", offset, recipe=(name, mode, getattr(thing, "encoding", None), path, is_the_jobs)
        )

    def obtain(self, node: Node, live: Any, decoder: Decoder) -> Any:
        if node.data == "closed":
            thing = io.StringIO() if live is MISSING or decoder.is_lenient else live
            thing.close()
            return thing
        is_same = (
            decoder.number in decoder.graph.from_setup
            or not node.recipe
            or getattr(live, "name", None) == node.recipe[0]
        )
        if live is not MISSING and not live.closed and is_same:
            if node.recipe and node.recipe[4] and not decoder.is_lenient:
                guard.continue_in(live, node.recipe[3])
            return live
        if not node.recipe:
            return self.build(node, decoder)
        name, mode, encoding, *_ = node.recipe
        return open(name, mode.replace("w", "a").replace("x", "a"), encoding=encoding)

    def fill(self, thing: Any, node: Node, decoder: Decoder) -> None:
        if isinstance(node.data, int):
            thing.seek(node.data)


class RawDescriptor(Codec):
    """One from the set-up stays each process's own. Any other is opened again. Both go on at the offset."""

    def encode(self, thing: Descriptor, encoder: Encoder) -> Node:
        if not thing.is_open():
            return Node("descriptor", "descriptor", "closed")
        status, flags = os.fstat(thing), fcntl.fcntl(thing, fcntl.F_GETFL)
        has_offset = stat.S_ISREG(status.st_mode) and not flags & (os.O_APPEND | os.O_PATH)
        offset = os.lseek(thing, 0, os.SEEK_CUR) if has_offset else None
        path = path_of(thing)
        if not (status.st_nlink and os.path.isabs(path)) and not encoder.is_from_setup(thing):
            raise Unserializable(
                "is the descriptor of a pipe or a deleted file, which a new process would lack",
                "close it within the step, or open it before the training loop",
            )
        return Node("descriptor", "descriptor", offset, recipe=(path, flags))

    def obtain(self, node: Node, live: Any, decoder: Decoder) -> Any:
        is_open = type(live) is Descriptor and live.is_open()
        if not node.recipe:
            return live if type(live) is Descriptor and not is_open else Descriptor(-1)
        path, flags = node.recipe
        if is_open and (decoder.number in decoder.graph.from_setup or path_of(live) == path):
            return live
        return Descriptor(os.open(path, flags), path)

    def fill(self, thing: Any, node: Node, decoder: Decoder) -> None:
        if isinstance(node.data, int):
            os.lseek(thing, node.data, os.SEEK_SET)
