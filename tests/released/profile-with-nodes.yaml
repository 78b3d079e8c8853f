# A Turnout profile. Add it with: turnout profile import FILE
# It holds the passwords and keys of nodes: keep it private.
turnout_profile: 1
name: travel
mode: inclusive
rules:
  - news.example
  - 10.8.0.0/16 -> office
nodes:
  home: socks5://fake:fake@203.0.113.11:1080
  office:
    wg_quick: "[Interface]\nPrivateKey = FAKEFAKEFAKEFAKEFAKEFAKEFAKEFAKEFAKEFAKEAAA=\nAddress = 10.8.0.2/32\nDNS = 10.8.0.1\n\n[Peer]\nPublicKey = PEERPEERPEERPEERPEERPEERPEERPEERPEERPEERAAA=\nAllowedIPs = 10.8.0.0/16\nEndpoint = 203.0.113.13:51820\n"
