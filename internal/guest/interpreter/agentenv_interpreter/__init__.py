"""The server of the code interpreter, and its kernels. It runs in a guest, on Debian's Python packages."""
