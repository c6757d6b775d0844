FROM bash:5
WORKDIR /app
RUN printf '%s\n' 12 7 23 >invoice.txt
