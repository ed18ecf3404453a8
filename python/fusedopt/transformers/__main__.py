"""python -m fusedopt.transformers enable | disable | status"""

import sys
from importlib import import_module
from importlib.util import find_spec

from .._hooks import command
from ._hook import HOOK, objections
from ._names import choices


def main() -> int:
    description = "Lets Hugging Face's Trainer take fusedopt's names in this Python environment."
    return command.run(HOOK, description, _show_names)


def _show_names() -> None:
    spec = find_spec("transformers")
    if not (spec and spec.origin):
        print("transformers is not installed.")
        return
    HOOK.enable()
    try:
        import_module("transformers.trainer")
    except Exception as error:
        print(f"The Trainer of transformers cannot be imported: {error}")
        return
    if not objections:  # Or they have just been logged.
        print(f"transformers {sys.modules['transformers'].__version__} takes these as optim:")
        print(*(f"  {name}" for name in choices()), sep="\n")


if __name__ == "__main__":
    sys.exit(main())
