name: local
processes: 8
