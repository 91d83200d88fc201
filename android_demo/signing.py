"""The key that signs the APK. Passwords reach the tools through their environment, never on a command line."""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path

from filelock import FileLock

from mobilize.android_demo.toolchain import Toolchain, ToolError, run
from mobilize.errors import BadInputError
from mobilize.files import cache_dir, replacing

STORE_PASSWORD = "MOBILIZE_KEYSTORE_PASSWORD"
KEY_PASSWORD = "MOBILIZE_KEY_PASSWORD"
DEBUG_PASSWORD, DEBUG_ALIAS = "android", "androiddebugkey"  # as in every Android tool


@dataclass(frozen=True)
class Key:
    store: Path
    alias: str | None
    password: str = field(repr=False)
    key_password: str = field(repr=False)


def own_key(store: Path, alias: str | None, password: str | None) -> Key:
    if not store.is_file():
        raise BadInputError(
            f"There is no keystore at {store}. To make one:\n"
            "  keytool -genkeypair -keystore my.keystore -alias app -keyalg RSA -validity 10000"
        )
    if not (password := password or os.environ.get(STORE_PASSWORD)):
        raise BadInputError(f"{store} needs its password. Put it in the environment variable {STORE_PASSWORD}.")
    return Key(store.absolute(), alias, password, os.environ.get(KEY_PASSWORD) or password)


def debug_key(tools: Toolchain) -> Key:
    """The one that Android Studio uses, made if there is none. A phone takes an update only from the same key."""
    store = Path(os.environ.get("ANDROID_USER_HOME") or Path.home() / ".android", "debug.keystore").absolute()
    with FileLock(cache_dir("locks") / "debug.keystore"):
        if not store.exists():
            store.parent.mkdir(parents=True, exist_ok=True)
            with replacing(store) as partial:
                options = ["-keyalg", "RSA", "-keysize", "2048", "-validity", "10950", "-alias", DEBUG_ALIAS]
                options += ["-dname", "CN=Android Debug,O=Android,C=US", "-storepass:env", STORE_PASSWORD]
                command = (tools.keytool, "-genkeypair", *options, "-keystore", partial.name)
                run("make a debug key", *command, cwd=partial.parent, env={STORE_PASSWORD: DEBUG_PASSWORD})
                partial.chmod(0o600)
    return Key(store, DEBUG_ALIAS, DEBUG_PASSWORD, DEBUG_PASSWORD)


def sign(tools: Toolchain, key: Key, apk: Path) -> str:
    """Sign in place, and give the SHA-256 of the certificate."""
    options: list[str | Path] = ["--ks", key.store, *(["--ks-key-alias", key.alias] if key.alias else [])]
    options += ["--ks-pass", f"env:{STORE_PASSWORD}", "--key-pass", f"env:{KEY_PASSWORD}"]
    options += ["--v1-signing-enabled", "false"]  # only phones before Android 7 read it
    passwords = {STORE_PASSWORD: key.password, KEY_PASSWORD: key.key_password}
    try:
        run("sign the APK", *tools.apksigner, "sign", *options, apk.name, cwd=apk.parent, env=passwords)
    except ToolError as error:
        if "Failed to load signer" not in str(error):
            raise
        cause = re.sub(r'(?s).*Failed to load signer "[^"]*":?\s*([\w.]+Exception: )?', "", str(error))
        reason = cause.partition("\n")[0]
        raise BadInputError(
            f"Can't sign with {key.store}: {reason}\nCheck that it is a keystore, and {STORE_PASSWORD}. "
            f"A key with a password of its own needs {KEY_PASSWORD}, and one of several keys needs --key-alias."
        ) from error
    report = run("verify the APK", *tools.apksigner, "verify", "--print-certs", apk.name, cwd=apk.parent)
    return str(re.findall(r"certificate SHA-256 digest: (\w+)", report)[0])
