"""What both stages know about a phone's memory."""

from typing import Literal

Precision = Literal["f32", "f16", "int8"]  # of the key-value cache

APP_RAM_SHARE = 0.5  # Android ends apps long before RAM is full
