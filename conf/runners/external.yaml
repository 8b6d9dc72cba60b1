name: external
unresponsive_seconds: 60
