"""Inflating a call's body. No I/O."""

import zlib

from harness.live.server.errors import ApiError, too_large

_MOST_GZIP_MEMBERS = 1024


def decode_body(body: bytes, encoding: str, max_bytes: int) -> bytes:
    """Inflate a body, within the limit on its size."""
    if encoding not in ("gzip", "deflate", "br", "zstd", "compress"):
        return body
    # Some clients leave out zlib's header, which starts with an 8.
    is_bare = encoding == "deflate" and not (body and body[0] & 15 == zlib.DEFLATED)
    inflated = bytearray()
    for _ in range(_MOST_GZIP_MEMBERS):
        member = zlib.decompressobj(-zlib.MAX_WBITS if is_bare else 32 + zlib.MAX_WBITS)
        try:
            inflated += member.decompress(body, max_bytes + 1 - len(inflated))
        except zlib.error:
            break
        if len(inflated) > max_bytes:
            raise too_large(max_bytes)
        if not member.eof:
            break
        if not (body := member.unused_data):
            return bytes(inflated)
    remedy = "Check its encoding headers: gzip and deflate are supported."
    raise ApiError(400, "invalid_body", f"the body cannot be decoded. {remedy}")
