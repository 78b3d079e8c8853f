"""Nodes that are links which another program keeps up."""
