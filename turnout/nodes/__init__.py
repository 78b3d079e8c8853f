"""Share links, wg-quick files and the nodes they describe."""
