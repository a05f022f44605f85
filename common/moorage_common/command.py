"""What the two programs share on the command line."""

import os
import re
import sys
from collections.abc import Callable, Sequence

from moorage_common.errors import MoorageError

_UNDECODED = re.compile("[\udc80-\udcff]")


def run_command(program: str, command: Callable[[], object]) -> None:
    """Run it, and turn an error into a message and exit status 1. No user sees a traceback."""
    try:
        command()
    except KeyboardInterrupt:
        sys.exit(130)
    except MoorageError as error:
        sys.exit(f"{program}: {error}")
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # Or the flush at exit complains too.
        sys.exit(141)
    except OSError as error:
        where = f"{error.filename}: " if error.filename else ""
        sys.exit(f"{program}: {where}{error.strerror or error}")
    except Exception as error:
        if isinstance(error, UnicodeEncodeError) and _UNDECODED.search("".join(sys.argv)):
            sys.exit(f"{program}: an argument is not UTF-8; check the encoding of your terminal")
        if os.environ.get("MOORAGE_DEBUG"):
            raise
        sys.exit(f"{program}: internal error: {error!r}; set MOORAGE_DEBUG=1 for a traceback")


def with_urls_joined(arguments: Sequence[str]) -> list[str]:
    """`--url A --url B` becomes `--url A,B`. Left alone, a parser would silently drop A."""
    joined: list[str] = []
    first: int | None = None
    words = iter(arguments)
    for word in words:
        url = next(words, None) if word == "--url" else None
        url = word.removeprefix("--url=") if word.startswith("--url=") else url
        if url is None:
            joined += [word, *words] if word == "--" else [word]
        elif first is None:
            first = len(joined)
            joined.append(f"--url={url}")
        else:
            joined[first] += f",{url}"
    return joined
