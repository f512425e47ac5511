"""Inflating a call's body, within the limit on its size. No I/O."""

import zlib

from harness.live.server.errors import ApiError

_UNSUPPORTED = ("br", "zstd", "compress")
_MOST_MEMBERS = 1024


def decode_body(body: bytes, encoding: str, max_bytes: int) -> bytes:
    if encoding in _UNSUPPORTED:
        raise _undecodable()
    if encoding == "gzip":
        window = 16 + zlib.MAX_WBITS
    elif encoding == "deflate":  # Some clients leave out zlib's header, which starts with an 8.
        window = zlib.MAX_WBITS if body and body[0] & 15 == zlib.DEFLATED else -zlib.MAX_WBITS
    else:
        return body
    inflated = bytearray()
    for _ in range(_MOST_MEMBERS):
        member = zlib.decompressobj(window)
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
    raise _undecodable()


def _undecodable() -> ApiError:
    return ApiError(
        400,
        "invalid_body",
        "the body cannot be decoded. Check its encoding headers: gzip and deflate are supported.",
    )


def too_large(max_bytes: int) -> ApiError:
    return ApiError(
        413, "body_too_large", f"the body is too large: the limit is {max_bytes:,} bytes. Split it."
    )
