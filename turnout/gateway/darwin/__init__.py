"""The gateway and the kill switch on macOS."""
