"""The firewall policy as one value, and the backends that apply it."""
