# A comment of the user's.
version: 1
proxy:
  socks_port: 1081
  http_port: false
  users: {ann: fake-password}
dns:
  direct: [198.51.100.251]
  tunnel: [198.51.100.252]
  names: {corp.example: 198.51.100.53}
split_tunnel:
  mode: inclusive
  rules:
    - {value: video.example, until: '2100-01-07T20:10:25Z'}
    - news.example
    - 10.8.0.0/16 -> office
    - list:ads -> block
    - list:work -> any
nodes:
  home: socks5://fake:fake@203.0.113.11:1080
  office: turnout-node-cdb33725f298.conf
subscriptions:
  paid: http://127.0.0.1:44409/fake-token
lists:
  ads:
    url: http://127.0.0.1:44409/ads.txt
    every: 12h
  work: turnout-list-75df313c5ae2b92b.list
groups:
  any:
    nodes:
      - home
      - paid
    pick: failover
selected: home
profiles:
  travel:
    mode: inclusive
    rules:
      - news.example
      - 10.8.0.0/16 -> office
presets:
  fun:
    - game
    - media
gateway:
  enabled: true
  lan:
    - lan0
kill_switch: 'on'
