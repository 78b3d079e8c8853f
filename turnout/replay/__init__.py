"""Runs a packet capture through the DNS observer, the sniffers and the rules."""
