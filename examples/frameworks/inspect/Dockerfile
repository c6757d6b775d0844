FROM python:3.11-slim
RUN echo "Built for this task." >/etc/motd
# Inspect's commands start here, but its relative file names start in root's home. So the two must be the same.
WORKDIR /root
