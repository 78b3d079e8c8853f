"""Cython with no I/O: indexes, the classifier, handshakes, sniffers and packets."""
