"""The entry point of the `rloom` command. It is here since a user's package may shadow `jobs`, which holds the CLI."""

import importlib
import sys

from rloom.errors import UserError
from rloom.installation import check_not_shadowed


def main() -> int:
    try:
        check_not_shadowed(sys.path)
    except UserError as error:
        print(f"Error: {error}", file=sys.stderr)
        return 2
    return importlib.import_module("jobs.cli").main()


if __name__ == "__main__":
    sys.exit(main())
