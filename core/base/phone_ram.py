"""How much of a phone's memory a model may take."""

APP_RAM_SHARE = 0.5  # Android ends apps long before RAM is full
