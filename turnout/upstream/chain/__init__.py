"""Nodes that are reached through another node or a group, called their front."""
