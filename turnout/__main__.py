"""Lets `python -m turnout` stand in for the `turnout` command."""

from turnout.ui.cli.main import main

if __name__ == "__main__":
    main()
