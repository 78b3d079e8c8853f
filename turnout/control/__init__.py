"""The control API's messages and client."""
