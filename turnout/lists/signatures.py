"""Names the files that are mistaken for lists, by how they start or end."""

SRS_MAGIC = b"SRS"
ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"
MMDB_MARKER = b"\xab\xcd\xefMaxMind.com"
MMDB_TAIL_BYTES = 128 << 10  # the marker and the metadata lie within these

_STARTS = {
    b"version https://git-lfs": "a Git LFS pointer",
    b"\x1f\x8b": "compressed with gzip; unpack it first",
    b"\xfd7zXZ\0": "compressed with xz; unpack it first",
    b"BZh91AY": "compressed with bzip2; unpack it first",
    b"7z\xbc\xaf": "a 7-Zip archive; unpack it first",
    b"PK\x03\x04": "a zip archive or an office document",
    b"\xd0\xcf\x11\xe0": "an office document; save it as plain text",
    b"{\\rtf": "an RTF document; save it as plain text",
    b"%PDF-": "a PDF document",
    b"SQLite format": "an SQLite database",
    b"W0F1dG9Qcm94eS": "an AutoProxy list in base64; decode it first",
    ZSTD_MAGIC: "a mihomo .mrs rule set, or compressed with zstd",
}


def is_srs(data: bytes) -> bool:
    return data.startswith(SRS_MAGIC) and data[3:4] < b"\t"  # a version, where text has a letter


def is_mmdb(data: bytes) -> bool:
    return MMDB_MARKER in data[-MMDB_TAIL_BYTES:]


def known_file(data: bytes) -> str | None:
    if is_srs(data):
        return "a sing-box .srs rule set"
    if is_mmdb(data):
        return "a MaxMind database, which belongs under `geoip`"
    return next((what for start, what in _STARTS.items() if data.startswith(start)), None)
