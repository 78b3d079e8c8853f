"""Living with the system: the doctor and the service."""
