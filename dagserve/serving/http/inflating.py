"""Compressed request bodies."""

import asyncio
import zlib

from dagserve.serving.faults import Fault, Status
from dagserve.serving.tensors import Buffer
from dagserve_ext.http_exchange import Exchange

_DEFLATED_PIECE = 2**12  # It inflates to at most a thousand times that.
_GZIP_OR_ZLIB = zlib.MAX_WBITS | 32


async def inflate(exchange: Exchange) -> Buffer:
    encoding, body = exchange.headers[b"content-encoding"].lower().decode(errors="replace"), exchange.body
    if encoding in ("", "identity"):
        return body
    if encoding not in ("gzip", "x-gzip", "deflate"):
        raise Fault(f"the Content-Encoding may be gzip or deflate, not {encoding!r}", Status.UNKNOWN_ENCODING)
    inflater, inflated = zlib.decompressobj(_GZIP_OR_ZLIB), bytearray()
    try:
        for start in range(0, len(body), _DEFLATED_PIECE):
            piece = inflater.decompress(body[start : start + _DEFLATED_PIECE])
            if inflater.unused_data:
                break
            exchange.hold("the inflated body", len(piece), len(body))
            inflated += piece
            await asyncio.sleep(0)  # Other requests go on meanwhile.
    except zlib.error as cause:
        raise Fault(f"the body is not valid {encoding}: {cause}") from None
    if not inflater.eof or inflater.unused_data:
        raise Fault(f"the body is not one whole {encoding} stream")
    return memoryview(inflated)
