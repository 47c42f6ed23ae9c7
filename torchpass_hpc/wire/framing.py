"""The bytes on a connection between nodes: a proof of the job's secret from each end, then framed messages.

The proofs have a fixed size, so nothing that a stranger sends is ever decoded.
"""

import hashlib
import hmac
import struct
from typing import Any

import msgspec

GREETING = b"torchpass/1\n"
NONCE_BYTES = 32
PROOF_BYTES = hashlib.sha256().digest_size
MAX_FRAME = 16 << 20
LENGTH = struct.Struct("!I")


class WireError(ConnectionError):
    """The peer has gone, does not know the secret, or does not speak this protocol."""


def proof(secret: bytes, role: bytes, server_nonce: bytes, client_nonce: bytes) -> bytes:
    return hmac.digest(secret, role + server_nonce + client_nonce, "sha256")


def check_proof(given: bytes, expected: bytes) -> None:
    if not hmac.compare_digest(given, expected):
        raise WireError("the peer does not know this job's secret")


def frame(message: msgspec.Struct) -> bytes:
    body = msgspec.msgpack.encode(message)
    if len(body) > MAX_FRAME:
        raise WireError(f"{type(message).__name__} takes {len(body)} bytes; the limit is {MAX_FRAME}")
    return LENGTH.pack(len(body)) + body


def body_size(start: bytes | bytearray) -> int:
    size: int = LENGTH.unpack_from(start)[0]
    if size > MAX_FRAME:
        raise WireError(f"a message of {size} bytes; the limit is {MAX_FRAME}")
    return size


def decode(decoder: msgspec.msgpack.Decoder[Any], body: bytes | bytearray) -> Any:
    try:
        return decoder.decode(body)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError, OverflowError) as error:
        raise WireError(f"a malformed message: {error}") from error
