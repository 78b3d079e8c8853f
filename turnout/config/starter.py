"""The configuration of someone who has not written one yet."""

STARTER = """\
# Turnout's configuration. Edit it by hand and run `turnout reload`, or use the
# commands, which keep your comments. `turnout check` validates it.
version: 1

# Point programs at these ports. false turns one off.
proxy:
  address: 127.0.0.1
  socks_port: 1080
  http_port: 8080

# true captures every program on this machine, and turns the kill switch on. It needs root.
gateway:
  enabled: false

# The servers that carry tunnel traffic: turnout node add home 'vless://...'
nodes: {}

split_tunnel:
  # inclusive: only what the rules list takes the tunnel.
  # exclusive: everything takes the tunnel but what the rules list.
  mode: inclusive
  # The first rule that matches wins. Some to try:
  #   turnout st add video.example
  #   turnout st add ads.example --via block
  #   turnout st add 192.0.2.0/24 --via direct
  rules: []
"""
