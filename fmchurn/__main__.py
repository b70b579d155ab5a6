"""The `fmchurn` entry point, which dispatches to a command."""

import runpy
import sys
from pathlib import Path

COMMANDS = {
    "train": "train the article's model on libsvm files (train.py)",
    "transform": "turn a table of categories into libsvm (libsvm_transform.py)",
    "fit": "find the best model for a table",
    "predict": "score a table or a libsvm file, or list its highest scores",
    "evaluate": "evaluate a model on new rows",
    "recommend": "find the best values of one field for each row",
    "serve": "serve a model over HTTP",
    "demo": "write the synthetic demo data as CSV",
}


def main() -> None:
    name = sys.argv.pop(1) if len(sys.argv) > 1 else "--help"
    if name in ("-h", "--help"):
        print("usage: fmchurn COMMAND [--help]\n")
        print(*(f"  {name:<11}{text}" for name, text in COMMANDS.items()), sep="\n")
        return
    if name not in COMMANDS:
        sys.exit(f"error: no command {name!r}; expected one of {', '.join(COMMANDS)}")
    package = Path(__file__).parent
    script = package / "cli" / ("libsvm_transform.py" if name == "transform" else f"{name}.py")
    # In a checkout, the article's two scripts are in the repository root.
    runpy.run_path(str(script if script.exists() else package.parent / script.name), {}, "__main__")


if __name__ == "__main__":
    main()
