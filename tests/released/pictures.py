"""A picture for the detectors to look at."""

import struct
import zlib


def write_picture(path):
    """Write a 64 × 64 greyscale PNG of a white square on black."""
    dark, crossing = bytes(64), bytes(16) + b"\xff" * 32 + bytes(16)
    rows = [dark] * 16 + [crossing] * 32 + [dark] * 16
    chunks = {
        b"IHDR": struct.pack(">IIBBBBB", 64, 64, 8, 0, 0, 0, 0),
        b"IDAT": zlib.compress(b"".join(b"\0" + row for row in rows)),
        b"IEND": b"",
    }
    content = b"\x89PNG\r\n\x1a\n"
    for kind, data in chunks.items():
        content += struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(content)
    return path
