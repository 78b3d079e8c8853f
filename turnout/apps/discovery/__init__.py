"""Finds installed and running applications. Nothing here starts one of them."""
