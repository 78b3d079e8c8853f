"""What commands do beside the daemon: the service, `doctor`, `down`, `replay` and `export`."""
