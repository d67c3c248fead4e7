"""Every setting as a flag, anywhere on the command line."""

import argparse
from typing import Any, get_origin

from runwright.errors import InvalidInput
from runwright.rights import SETTINGS
from runwright.settings import Settings, flag_name


def split_settings(arguments: list[str]) -> tuple[dict[str, Any], list[str]]:
    """Take out the settings, by field name. What is left is for the command."""
    parser = argparse.ArgumentParser(
        add_help=False, allow_abbrev=False, exit_on_error=False, argument_default=argparse.SUPPRESS
    )
    for name, field in Settings.model_fields.items():
        if field.annotation is bool:
            parser.add_argument(flag_name(name), action=argparse.BooleanOptionalAction)
        else:
            repeats = get_origin(field.annotation) is list
            parser.add_argument(flag_name(name), action="append" if repeats else "store")
    end = arguments.index("--") if "--" in arguments else len(arguments)
    try:
        overrides, rest = parser.parse_known_args(arguments[:end])
    except argparse.ArgumentError as error:
        raise InvalidInput(f"Bad flag {error.argument_name}: {error.message}.") from None
    # An empty flag undoes an optional setting that a variable or the file gives.
    unset = {
        name: None
        for name, value in vars(overrides).items()
        if value == "" and name in SETTINGS and Settings.model_fields[name].default is None
    }
    return vars(overrides) | unset, rest + arguments[end:]
