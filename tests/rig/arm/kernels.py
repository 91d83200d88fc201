"""Which of Arm's matrix instructions ran, from qemu's log of those that it translated."""

import re

# The mask and the value of each.
ENCODINGS = [
    (0x9FE0FC00, 0x0E809400, "dotprod"),  # SDOT and UDOT, by vector
    (0x9FC0F400, 0x0F80E000, "dotprod"),  # and by element
    (0xDFE0F400, 0x4E80A400, "i8mm"),  # SMMLA, UMMLA and USMMLA
    (0xFEC0001C, 0xA0800000, "SME integers"),  # SMOPA and its unsigned forms
    (0xFFE0001C, 0x80800000, "SME floats"),  # FMOPA
    (0xFF000000, 0xC1000000, "SME2"),  # all arithmetic on several vectors
]


def kernels_run(log):
    words = {int(word, 16) for word in re.findall(r"^0x\w+:  (\w{8}) ", log.read_text(), re.MULTILINE)}
    return {name for mask, value, name in ENCODINGS if any(word & mask == value for word in words)}
