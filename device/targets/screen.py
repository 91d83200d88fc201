"""Keeping a phone's screen on. With it off, Android slows the processor, and soon suspends it.

The commands that restore the owner's settings are written to the phone before anything is changed. They are run when
mobilize lets go of the phone, or by the next run, or by the phone itself once mobilize's files have stopped changing.
"""

import secrets
from shlex import quote

from mobilize.device.transport.android import AndroidTransport

# The first setting keeps the screen on with any charger, even at the lock screen. The second does so on battery, but
# only while the phone is unlocked.
SETTINGS = {"global stay_on_while_plugged_in": 15, "system screen_off_timeout": 86_400_000}
RESTORE = "restore-settings.sh"
ABANDONED_MINUTES = 10
GUARD_PERIOD_S = 2
_RESTORE_NOW = f"sh {RESTORE}; rm -f {RESTORE} guard"


def keep_on(link: AndroidTransport, home: str) -> None:
    """Save the owner's settings, change them to keep the screen on, wake the phone, and start the guard.

    The guard is a loop on the phone that restores the settings once mobilize has been gone for a while. Some makers
    don't let the shell change settings. The benchmark then sees the screen go off, and says so.
    """
    save = "; ".join(
        f'old=$(settings get {name}); case $old in null) echo "settings delete {name}";; '
        f'[0-9]*) echo "settings put {name} $old";; esac'
        for name in SETTINGS
    )
    change = "; ".join(f"grep -q '{name}' {RESTORE} && settings put {name} {value}" for name, value in SETTINGS.items())
    token = secrets.token_hex(4)  # so that a new guard replaces the one before
    guard = (
        f'while sleep {GUARD_PERIOD_S}; [ "$(cat guard)" = {token} ]; do '
        f'[ "$(find . -mmin -{ABANDONED_MINUTES})" ] || {{ {_RESTORE_NOW}; }}; done'
    )
    link.shell(
        f"mkdir -p {home} && cd {home} || exit\n"
        f'[ -e {RESTORE} ] || {{ lines=$({save}); echo "$lines" >partial && mv partial {RESTORE}; }}\n'
        f"{change}; input keyevent KEYCODE_WAKEUP\n"
        f"echo {token} >guard; trap '' HUP; sh -c {quote(guard)} </dev/null >/dev/null 2>&1 &"
    )


def restore(link: AndroidTransport, home: str) -> None:
    link.shell(f"cd {home} && [ -e {RESTORE} ] && {{ {_RESTORE_NOW}; }}")
