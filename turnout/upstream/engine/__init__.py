"""Nodes that a child process carries: Xray or sing-box."""
