"""The bytes on a connection between nodes: a proof of the job's secret from each end, then signed frames.

The proofs have a fixed size, and a frame is decoded after its signature is checked. So nothing that a
stranger sends is ever decoded.
"""

import hashlib
import hmac
import struct
from typing import Any

import msgspec

GREETING = b"torchpass/2\n"
NONCE_BYTES = 32
PROOF_BYTES = hashlib.sha256().digest_size
SIGNATURE_BYTES = 16
MAX_FRAME = 16 << 20
LENGTH = struct.Struct("!I")


class WireError(ConnectionError):
    """The peer has gone, does not know the secret, or does not speak this protocol."""


def proof(secret: bytes, role: bytes, server_nonce: bytes, client_nonce: bytes) -> bytes:
    return hmac.digest(secret, role + server_nonce + client_nonce, "sha256")


def check_proof(given: bytes, expected: bytes) -> None:
    if not hmac.compare_digest(given, expected):
        raise WireError("the peer does not know this job's secret")


class Signer:
    """Signs or checks what goes one way on one connection.

    Each direction has its own key, and each signature covers its number in the sequence. So nothing can be
    repeated, left out, reordered, sent back or moved to another connection.
    """

    def __init__(self, secret: bytes, sender: bytes, server_nonce: bytes, client_nonce: bytes) -> None:
        self._keyed = hmac.new(proof(secret, b"key of " + sender, server_nonce, client_nonce), None, "sha256")
        self._count = 0
        self.seed = int.from_bytes(proof(secret, b"seed of " + sender, server_nonce, client_nonce)[:8], "big")
        """For the quick checksum of tensors, so that nobody else can compute that."""

    def sign(self, data: bytes | bytearray) -> bytes:
        digest = self._keyed.copy()
        digest.update(self._count.to_bytes(8, "big"))
        digest.update(data)
        self._count += 1
        return digest.digest()[:SIGNATURE_BYTES]

    def verified(self, signed: bytes | bytearray) -> bytes | bytearray:
        """What comes before the signature."""
        data = signed[:-SIGNATURE_BYTES]
        if not hmac.compare_digest(signed[-SIGNATURE_BYTES:], self.sign(data)):
            raise WireError("a signature does not match: the data was damaged or altered on its way")
        return data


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
