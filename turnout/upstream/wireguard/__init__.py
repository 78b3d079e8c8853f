"""WireGuard nodes."""
