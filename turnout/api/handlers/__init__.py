"""The control API's endpoints. Each takes a message and returns one, or raises."""
