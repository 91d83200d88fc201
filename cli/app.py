import os
import sys
from pathlib import Path
from typing import Annotated

import typer

from mobilize.base.units import format_bytes
from mobilize.cli.console import JsonFlag, TerminalProgress, out, print_json
from mobilize.cli.device_console import DeviceOption
from mobilize.cli.flags import BundleArgument, RepetitionPenaltyOption


def app(
    bundle: BundleArgument,
    folder: Annotated[Path, typer.Option("--out", "-o", metavar="DIR", help="The folder to write.")] = Path("app"),
    install: Annotated[bool, typer.Option("--install", help="Also install it on a phone, and start it.")] = False,
    device: DeviceOption = None,
    embed: Annotated[bool, typer.Option("--embed", help="Put the bundle inside the APK; 1 GB at most.")] = False,
    aab: Annotated[
        bool, typer.Option("--aab", help="Write an app bundle for Google Play, with the bundle in its packs.")
    ] = False,
    system: Annotated[str | None, typer.Option(metavar="TEXT", help="The system message of every chat.")] = None,
    tools: Annotated[str | None, typer.Option(metavar="NAME", help="calculator, the default, or none.")] = None,
    greedy: Annotated[bool, typer.Option("--greedy", help="Always take the likeliest token.")] = False,
    repetition_penalty: RepetitionPenaltyOption = None,
    report_url: Annotated[
        str | None, typer.Option(metavar="URL", help="Let users report a reply, which is posted here as JSON.")
    ] = None,
    privacy_url: Annotated[str | None, typer.Option(metavar="URL", help="Your privacy policy, for the menu.")] = None,
    name: Annotated[str, typer.Option(help="The name under the app's icon.")] = "Mobilize Chat",
    package: Annotated[str, typer.Option(help="The application id.")] = "mobilize.chat",
    version_code: Annotated[int, typer.Option(metavar="N", help="Google Play needs a higher one each time.")] = 1,
    abi: Annotated[
        list[str] | None, typer.Option(help="arm64-v8a, the default, or x86_64 for an emulator; repeat it for both.")
    ] = None,
    keystore: Annotated[
        Path | None,
        typer.Option(
            help="Sign with this, not the debug key. Its password is MOBILIZE_KEYSTORE_PASSWORD, or asked for."
        ),
    ] = None,
    key_alias: Annotated[str | None, typer.Option(help="The key, if the keystore has several.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Build a chat app for a bundle: a signed APK to hand to a tester, or an app bundle for Google Play."""
    from mobilize.android_demo import build_app
    from mobilize.android_demo.builder.signing import STORE_PASSWORD

    ask = keystore and keystore.is_file() and not os.environ.get(STORE_PASSWORD) and sys.stdin.isatty()
    built = build_app(
        bundle,
        folder,
        name=name,
        package=package,
        abis=abi or (),
        embed=embed,
        aab=aab,
        version_code=version_code,
        system=system,
        tools=tools,
        greedy=greedy,
        repetition_penalty=repetition_penalty,
        report_url=report_url,
        privacy_url=privacy_url,
        keystore=keystore,
        key_alias=key_alias,
        password=typer.prompt(f"Password of {keystore}", hide_input=True, err=True) if ask else None,
        install=install,
        device=device,
        progress=TerminalProgress(),
    )
    if as_json:
        installed = {"serial": built.serial, "bundle": built.bundle_on_phone} if built.serial else None
        print_json({**built.manifest, "folder": str(folder), "installed": installed})
        return
    key = "the debug key" if keystore is None else keystore
    packs = len(built.manifest["bundle"]["packs"])
    inside = f", with the bundle in {packs} pack{'s' * (packs > 1)}" if aab else ", with the bundle inside" * embed
    out.print(f"{built.apk} ({format_bytes(built.apk.stat().st_size)}{inside}), signed with {key}")
    if built.bundle:
        out.print(f"{built.bundle} ({format_bytes(built.bundle.stat().st_size)})")
    if built.serial:
        out.print(f"Installed and started on {built.serial}")
    elif aab:
        out.print(f"{folder / 'README.txt'} has the steps for Google Play, and for trying it on a phone first.")
    else:
        out.print(f"Hand {folder} to a tester: README.txt there has the steps. With a phone attached, add --install.")
