"""Runs in a container: a web app that adds a row to PostgreSQL at each POST, and lists the rows at a GET."""

import contextlib
import json
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

import psycopg2  # type: ignore[import-untyped]


def query(statement: str, *values: str) -> list[Any]:
    with contextlib.closing(psycopg2.connect(host="db", user="postgres")) as db, db, db.cursor() as cursor:
        cursor.execute(statement, values)
        return [row[0] for row in cursor] if cursor.description else []


class Handler(BaseHTTPRequestHandler):
    def answer(self, rows: list[Any]) -> None:
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(rows).encode())

    def do_GET(self) -> None:
        self.answer(query("select name from orders order by id"))

    def do_POST(self) -> None:
        self.answer(query("insert into orders (name) values (%s) returning id", self.path[1:]))


query("create table if not exists orders (id serial primary key, name text unique)")
ThreadingHTTPServer(("", 8000), Handler).serve_forever()
