"""What the two programs share on the command line."""

import os
import sys
from collections.abc import Callable
from typing import Any

from typer.core import TyperOption

from moorage_common.errors import MoorageError


def run_command(program: str, command: Callable[[], object]) -> None:
    """Run it, and turn an error into a message and exit status 1. No user sees a traceback."""
    try:
        command()
    except KeyboardInterrupt:
        sys.exit(130)
    except MoorageError as error:
        sys.exit(f"{program}: {error}")
    except OSError as error:
        where = f"{error.filename}: " if error.filename else ""
        sys.exit(f"{program}: {where}{error.strerror or error}")
    except Exception as error:
        if os.environ.get("MOORAGE_DEBUG"):
            raise
        sys.exit(f"{program}: internal error: {error!r}; set MOORAGE_DEBUG=1 for a traceback")


def add_trust_options(command: Any) -> None:
    """Wherever there is `--url`, also take the options that say whom to trust.

    They set the variables that every client reads, so no command has to pass them on.
    """
    for subcommand in getattr(command, "commands", {}).values():
        add_trust_options(subcommand)
    if any("--url" in each.opts for each in command.params):
        command.params += [
            _exported("--ca-file", metavar="FILE", help="Verify the reconciler with this CA."),
            _exported("--allow-plain-http", is_flag=True, help="Allow http:// beyond loopback."),
        ]


def _exported(flag: str, **details: Any) -> TyperOption:
    def export(_context: object, _option: object, value: object) -> None:
        if value:
            os.environ["MOORAGE" + flag[1:].replace("-", "_").upper()] = str(value)

    return TyperOption(param_decls=[flag], callback=export, expose_value=False, **details)
