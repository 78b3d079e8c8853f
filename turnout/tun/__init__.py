"""Gateway ingress: the device, its routes and the packet path."""
