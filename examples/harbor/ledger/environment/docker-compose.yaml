services:
  main:
    depends_on:
      ledger:
        condition: service_healthy
  ledger:
    image: busybox:stable
    command: [httpd, -f, -h, /www]
    volumes:
      - ./ledger:/www:ro
    healthcheck:
      test: [CMD, wget, -qO-, http://127.0.0.1/cgi-bin/entries]
      start_period: 10m
      start_interval: 2s
      interval: 10m
