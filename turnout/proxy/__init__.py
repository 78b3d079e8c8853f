"""SOCKS and HTTP ingress. It asks the router and never classifies."""
