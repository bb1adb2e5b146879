"""The byte-level alphabet of GPT-2's vocabulary files, which writes each byte as one printable character."""

_PRINTABLE_BYTES = [*range(ord("!"), ord("~") + 1), *range(ord("¡"), ord("¬") + 1), *range(ord("®"), ord("ÿ") + 1)]
_UNPRINTABLE_BYTES = [byte for byte in range(256) if byte not in _PRINTABLE_BYTES]
_BYTE_BY_CODE_POINT = {256 + index: byte for index, byte in enumerate(_UNPRINTABLE_BYTES)}
_CODE_POINT_BY_BYTE = {byte: code_point for code_point, byte in _BYTE_BY_CODE_POINT.items()}


def decode_byte_level_token(token: str) -> bytes:
    """Return the bytes that a token of a byte-level vocabulary stands for."""
    return token.translate(_BYTE_BY_CODE_POINT).encode("latin-1")


def encode_byte_level_token(token: bytes) -> str:
    """Return the string under which a byte-level vocabulary lists the bytes `token`."""
    return token.decode("latin-1").translate(_CODE_POINT_BY_BYTE)
