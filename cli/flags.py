"""A verb's flags: made from the `Settings` that its Python function takes, and each given one value."""

import copy
import inspect
import pkgutil
from collections.abc import Callable, Iterator
from functools import update_wrapper
from pathlib import Path
from typing import Annotated, Any, get_args, get_origin

import typer
from typer.core import TyperCommand, TyperOption

from mobilize.errors import BadInputError

Verb = Callable[..., None]

# Text and not a Path, which would drop the `./` that tells a file from a name on the hub.
BundleArgument = Annotated[str, typer.Argument(help="A .litertlm file, or hf://ORG/REPO[/FILE] on the hub.")]
RepetitionPenaltyOption = Annotated[
    float | None, typer.Option(help="Makes a reply less likely to loop; 1 is none. Default: the bundle's.")
]
DropOldestFlag = Annotated[
    bool, typer.Option("--drop-oldest", help="At the cap, drop the oldest turns and keep the system message.")
]
ConfigOption = Annotated[
    Path | None, typer.Option(metavar="FILE", help="A TOML file of these settings. Flags win over it.")
]


class Command(TyperCommand):
    """Refuses a flag that takes one value and is given several. The parser would keep the last without a word."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        if not ctx.resilient_parsing:  # which is set during a shell's completion
            self._refuse_repeats(ctx, args)
        return super().parse_args(ctx, args)

    def _refuse_repeats(self, ctx: Any, args: list[str]) -> None:
        """Parses the arguments with a copy of the command in which every option collects all its values."""
        collector = copy.copy(self)
        collector.params = [copy.copy(param) for param in self.params]
        single = [param for param in collector.params if isinstance(param, TyperOption) and not param.multiple]
        for option in single:
            option.multiple = True
        given, _, _ = collector.make_parser(ctx).parse_args(list(args))
        for option in single:
            values = list(dict.fromkeys(given.get(str(option.name), ())))
            if len(values) < 2:
                continue
            name = option.opts[0]
            if option.secondary_opts:
                raise BadInputError(f"{name} and {option.secondary_opts[0]} contradict each other. Leave one out.")
            raise BadInputError(f"{name} takes one value, and was given {' and '.join(values)}. Leave all but one out.")


def with_flags(verb: Verb, described: bool) -> Verb:
    """Replace `**settings: Annotated[Any, "module:Class"]` by that class's fields, or drop it if not `described`."""
    *own, last = inspect.signature(verb).parameters.values()
    if last.kind != last.VAR_KEYWORD:
        return verb
    added = list(_parameters(get_args(last.annotation)[1])) if described else []
    ordered = [*(p for p in own if p.default is p.empty), *added, *(p for p in own if p.default is not p.empty)]
    run = update_wrapper(lambda **values: verb(**values), verb)
    vars(run)["__signature__"] = inspect.Signature(ordered)
    run.__annotations__ = {p.name: p.annotation for p in ordered}
    return run


def _parameters(settings: str) -> Iterator[inspect.Parameter]:
    """Yields a parameter for each flag of a `Settings` class. Values stay text or None, for that class to parse."""
    from mobilize.base.settings import ARGUMENT, Flag

    for key, field in pkgutil.resolve_name(settings).model_fields.items():
        for flag in (item for item in field.metadata if isinstance(item, Flag)):
            default = {True: "on", False: "off"}[field.default] if isinstance(field.default, bool) else field.default
            text = flag.help + (f" Default: {default}." if default not in (None, ()) else "")
            kind = bool if flag.metavar is None else list[str] if get_origin(field.annotation) is tuple else str
            if ARGUMENT in flag.names:
                info = typer.Argument(help=text, metavar=f"[{flag.metavar}]")
            else:
                info = typer.Option(*flag.names or [f"--{key.replace('_', '-')}"], help=text, metavar=flag.metavar)
            annotation: Any = Annotated[kind | None, info]
            yield inspect.Parameter(key, inspect.Parameter.POSITIONAL_OR_KEYWORD, default=None, annotation=annotation)
