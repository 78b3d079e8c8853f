"""Share links and the nodes they describe."""
