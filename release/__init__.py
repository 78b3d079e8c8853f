"""Builds the Debian package and the manylinux wheel. `make deb` and `make wheel` run it."""
