"""Runs in the sandbox, and keeps a SQLite database in its memory.

For each statement on the pipe /tmp/in, it answers on /tmp/out with the work that the queries then take, in SQLite's
instructions, and the size of the indexes in KiB.
"""

import os
import random
import sqlite3
from pathlib import Path

ROWS = 20_000
QUERIES = [
    *(f"SELECT sum(amount) FROM orders WHERE customer = {customer}" for customer in (7, 17, 27)),
    *(f"SELECT max(amount) FROM orders WHERE product = {product}" for product in (3, 300)),
    "SELECT avg(amount) FROM orders WHERE day = 100",
]


def load() -> sqlite3.Connection:
    # A cached statement would carry its count of instructions over from one run to the next.
    database, pick = sqlite3.connect(":memory:", cached_statements=0), random.Random(1).randrange
    database.execute("CREATE TABLE orders (customer, product, day, amount, address)")
    rows = ((pick(50), pick(500), pick(365), pick(10_000), f"{pick(999)} Long Street") for _ in range(ROWS))
    database.executemany("INSERT INTO orders VALUES (?, ?, ?, ?, ?)", rows)
    return database


def size(database: sqlite3.Connection) -> int:
    (used,) = database.execute("SELECT page_count * page_size FROM pragma_page_count, pragma_page_size").fetchone()
    return int(used) >> 10


def work(database: sqlite3.Connection) -> int:
    """Unlike a time, this is the same in every run."""
    ticks: list[None] = []
    database.set_progress_handler(lambda: ticks.append(None), 100)
    for query in QUERIES:
        database.execute(query).fetchall()
    database.set_progress_handler(None, 0)
    return 100 * len(ticks)


def serve() -> None:
    database = load()
    table = size(database)
    if os.fork():  # the command ends once the data is loaded, and its child stays
        return
    while True:
        script = Path("/tmp/in").read_text()
        with open("/tmp/out", "w") as answer:  # opened first, so that a failure does not leave its reader waiting
            database.executescript(script)
            print(work(database), size(database) - table, file=answer)


if __name__ == "__main__":
    serve()
