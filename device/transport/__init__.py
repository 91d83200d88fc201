"""How commands and files reach a device: the `adb` program, the adb-shell library, or this computer itself."""
