"""The key that signs the app. Passwords reach the tools through their environment, never on a command line."""

import base64
import hashlib
import os
import re
import shlex
from dataclasses import dataclass, field
from pathlib import Path

from filelock import FileLock

from mobilize.android_demo.builder.toolchain import Toolchain, ToolError, run
from mobilize.base.files import cache_dir, replacing
from mobilize.errors import BadInputError

STORE_PASSWORD = "MOBILIZE_KEYSTORE_PASSWORD"
KEY_PASSWORD = "MOBILIZE_KEY_PASSWORD"
DEBUG_PASSWORD, DEBUG_ALIAS = "android", "androiddebugkey"  # as in every Android tool
ENGLISH = "-J-Duser.language=en"  # the JDK's tools translate what they print


@dataclass(frozen=True)
class Key:
    store: Path
    alias: str | None
    password: str = field(repr=False)
    key_password: str = field(repr=False)

    @property
    def environment(self) -> dict[str, str]:
        return {STORE_PASSWORD: self.password, KEY_PASSWORD: self.key_password}


def own_key(store: Path, alias: str | None, password: str | None) -> Key:
    if not store.is_file():
        raise BadInputError(
            f"There is no keystore at {store}. To make one:\n"
            f"  keytool -genkeypair -keystore {shlex.quote(str(store))} -alias app -keyalg RSA -validity 10000"
        )
    if not (password := password or os.environ.get(STORE_PASSWORD)):
        raise BadInputError(f"{store} needs its password. Put it in the environment variable {STORE_PASSWORD}.")
    return Key(store.absolute(), alias, password, os.environ.get(KEY_PASSWORD) or password)


def debug_key(tools: Toolchain) -> Key:
    """Returns Android Studio's debug key, made if there is none. A phone takes an update only from the same key."""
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
    try:
        run("sign the APK", *tools.apksigner, "sign", *options, apk.name, cwd=apk.parent, env=key.environment)
    except ToolError as error:
        if "Failed to load signer" not in str(error):
            raise
        cause = re.sub(r'(?s).*Failed to load signer "[^"]*":?\s*([\w.]+Exception: )?', "", str(error))
        raise _unusable(key, cause) from error
    report = run("verify the APK", *tools.apksigner, "verify", "--print-certs", apk.name, cwd=apk.parent)
    return str(re.findall(r"certificate SHA-256 digest: (\w+)", report)[0])


def sign_aab(tools: Toolchain, key: Key, aab: Path, alias: str) -> None:
    """Sign in place. An app bundle has a JAR's signature, which apksigner doesn't write."""
    options: list[str | Path] = ["-keystore", key.store, "-digestalg", "SHA-256", "-sigfile", "UPLOAD"]
    options += ["-storepass:env", STORE_PASSWORD, "-keypass:env", KEY_PASSWORD, aab.name, alias]
    try:
        run("sign the app bundle", tools.jarsigner, ENGLISH, *options, cwd=aab.parent, env=key.environment)
    except ToolError as error:
        if not re.search("recover key|not a private key|padded", str(error)):
            raise
        raise _unusable(key, str(error).rpartition("jarsigner: ")[2]) from error


def find_certificate(tools: Toolchain, key: Key) -> tuple[str, str]:
    """Finds the key's alias and its certificate's hash. jarsigner needs the alias even if there is only one key."""
    options: list[str | Path] = ["-keystore", key.store, *(["-alias", key.alias] if key.alias else [])]
    options += ["-storepass:env", STORE_PASSWORD]
    try:
        listing = run("read the keystore", tools.keytool, ENGLISH, "-list", "-rfc", *options, env=key.environment)
    except ToolError as error:
        raise _unusable(key, re.sub(r"(?s).*?keytool error: [\w.]+: ", "", str(error))) from error
    pattern = r"Alias name: (.*)\n.*\nEntry type: PrivateKeyEntry\n[^-]*-+BEGIN CERTIFICATE-+([^-]+)"
    keys = re.findall(pattern, listing)
    if len(keys) != 1:
        raise _unusable(key, "it has multiple key entries" if keys else "it has no such private key")
    return key.alias or keys[0][0], hashlib.sha256(base64.b64decode(keys[0][1])).hexdigest()


def _unusable(key: Key, cause: str) -> BadInputError:
    reason = cause.partition("\n")[0]
    return BadInputError(
        f"Can't sign with {key.store}: {reason}\nCheck that it is a keystore, and {STORE_PASSWORD}. "
        f"A key with a password of its own needs {KEY_PASSWORD}, and one of several keys needs --key-alias."
    )
