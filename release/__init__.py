"""Builds the Debian package and the wheels for Linux and Windows. The Makefile runs it."""
