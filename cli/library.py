import json
from pathlib import Path
from typing import Annotated

import typer

from mobilize.base.units import format_bytes
from mobilize.cli.console import JsonFlag, TerminalProgress, out, print_json


def library(
    folder: Annotated[Path, typer.Option("--out", "-o", metavar="DIR", help="The folder to write.")] = Path("library"),
    packs: Annotated[
        str | None, typer.Option(metavar="BUNDLE", help="Also write this bundle as Gradle modules for Google Play.")
    ] = None,
    catalog: Annotated[
        list[str] | None,
        typer.Option(metavar="BUNDLE", help="Also write a catalog to download from; repeat it, best bundle first."),
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Build the Android library for your own app, as a Maven folder."""
    from mobilize.android_demo import build_library

    built = build_library(folder, packs=packs, catalog=catalog or (), progress=TerminalProgress())
    if as_json:
        written = {"packs": list(map(str, built.packs)), "catalog": built.catalog and str(built.catalog)}
        print_json({**built.manifest, "folder": str(folder), **written})
        return
    settings = [f"dependencyResolutionManagement.repositories.maven(url = file({_kotlin(folder)}))"]
    module = [f'dependencies.add("implementation", "{built.dependency}")']
    for pack in built.packs:
        settings += [f'include(":{pack.name}")', f'project(":{pack.name}").projectDir = file({_kotlin(pack)})']
        module.append(f'android.assetPacks += ":{pack.name}"')
    out.print(f"{built.aar} ({format_bytes(built.aar.stat().st_size)})")
    for file, lines in (("settings.gradle.kts", settings), ("the app's build.gradle.kts", module)):
        out.print(f"At the end of {file}:\n" + "\n".join(f"    {line}" for line in lines), soft_wrap=True)
    if built.catalog:
        out.print(f"Publish {built.catalog} and its bundles in one folder, over HTTPS.")


def _kotlin(path: Path) -> str:
    return json.dumps(path.absolute().as_posix(), ensure_ascii=False).replace("$", r"\$")
