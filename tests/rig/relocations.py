"""Expands Android's packed relocations (APS2) into the plain table that musl's loader reads."""

import struct

PROGRAM_HEADER = struct.Struct("<IIQQQQQQ")
PT_LOAD, PT_DYNAMIC, PT_NOTE = 1, 2, 4
DT_RELA, DT_RELASZ, DT_ANDROID_RELA, DT_ANDROID_RELASZ = 7, 8, 0x60000011, 0x60000012
BY_INFO, BY_OFFSET_DELTA, BY_ADDEND, HAS_ADDEND = 1, 2, 4, 8
PAGE = 0x10000


def signed_numbers(data):
    value = shift = 0
    for byte in data:
        value |= (byte & 0x7F) << shift
        shift += 7
        if byte < 0x80:
            yield value - (1 << shift) if byte & 0x40 else value
            value = shift = 0


def unpack(packed):
    assert packed[:4] == b"APS2"
    read = signed_numbers(packed[4:]).__next__
    left, offset, addend = read(), read(), 0
    while left:
        size, flags = read(), read()
        delta = read() if flags & BY_OFFSET_DELTA else None
        info = read() if flags & BY_INFO else None
        if not flags & HAS_ADDEND:
            addend = 0
        elif flags & BY_ADDEND:
            addend += read()
        for _ in range(size):
            offset += read() if delta is None else delta
            this_info = read() if info is None else info
            if flags & HAS_ADDEND and not flags & BY_ADDEND:
                addend += read()
            yield struct.pack("<QQq", offset, this_info, addend)
        left -= size


def expand(library):
    """The library with the table in a new segment at its end, which takes the place of the note's header."""
    image = bytearray(library)
    (first,), (count,) = struct.unpack_from("<Q", image, 32), struct.unpack_from("<H", image, 56)
    places = [first + index * PROGRAM_HEADER.size for index in range(count)]
    headers = {place: PROGRAM_HEADER.unpack_from(image, place) for place in places}
    dynamic = next(header for header in headers.values() if header[0] == PT_DYNAMIC)
    tags = {}
    for place in range(dynamic[2], dynamic[2] + dynamic[5], 16):
        tag, value = struct.unpack_from("<QQ", image, place)
        tags[tag] = place, value
    # The packed table is in the first segment, where addresses are file offsets.
    start, size = tags[DT_ANDROID_RELA][1], tags[DT_ANDROID_RELASZ][1]
    table = b"".join(unpack(image[start : start + size]))

    end = max(header[3] + header[6] for header in headers.values() if header[0] == PT_LOAD)
    address = end + -end % PAGE
    image += bytes(-len(image) % PAGE)
    note = next(place for place, header in headers.items() if header[0] == PT_NOTE)
    PROGRAM_HEADER.pack_into(image, note, PT_LOAD, 4, len(image), address, address, len(table), len(table), PAGE)
    struct.pack_into("<QQ", image, tags[DT_ANDROID_RELA][0], DT_RELA, address)
    struct.pack_into("<QQ", image, tags[DT_ANDROID_RELASZ][0], DT_RELASZ, len(table))
    return image + table
