"""The DNS server, its upstream clients and the cache."""
