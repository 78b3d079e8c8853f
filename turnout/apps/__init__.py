"""Which program owns a socket, and which applications are installed."""
