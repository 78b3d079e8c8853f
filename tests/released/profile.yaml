# A Turnout profile. Add it with: turnout profile import FILE
turnout_profile: 1
name: travel
mode: inclusive
rules:
  - news.example
  - 10.8.0.0/16 -> office
