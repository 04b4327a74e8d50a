"""The entry point of `python -m stagewise`."""

from stagewise.cli.main import main

if __name__ == "__main__":
    main(prog_name="stagewise")
