#!/bin/sh
sed -i 's/in intervals:/in sorted(intervals):/; s/\[0\], end)/[0], max(end, merged[-1][1]))/' /app/intervals.py
