"""Keeps the kernel's firewall, routes and bypass tables in step with the snapshot."""
