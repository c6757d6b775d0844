FROM python:3.13-slim
ENV PYTHONPATH=/app
WORKDIR /app
COPY intervals.py .
