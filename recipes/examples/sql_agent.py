"""The agent of grpo-smollm2-sql-agent: the model writes a query, and may correct it once."""

import contextlib
import random
import sqlite3
from collections import Counter
from typing import Any

from openai import AsyncOpenAI

NAMES = (
    "Ada Alan Alice Amir Anna Ben Carl Chen Clara Dan Eva Finn Grace Hugo Ida Ivan Jack Jane Kate "
    "Leo Lily Luis Maya Mia Nina Noah Omar Paul Rosa Sam Sara Tom Vera Will Yuki Zoe"
)
CITIES = "Berlin Cairo Delhi Lima London Madrid Oslo Paris Rome Seoul Sydney Tokyo"
JOBS = "baker chef clerk doctor driver farmer nurse pilot teacher writer"
OPENING = [
    {"role": "system", "content": "Reply in SQL. Table: staff(name, city, job, age, pay)"},
    {"role": "user", "content": "What is the job of Max?"},
    {"role": "assistant", "content": "SELECT job FROM staff WHERE name = 'Max';"},
    {"role": "user", "content": "Count the staff in Bern."},
    {"role": "assistant", "content": "SELECT COUNT(*) FROM staff WHERE city = 'Bern';"},
    {"role": "user", "content": "Who is paid 450?"},
    {"role": "assistant", "content": "SELECT name FROM staff WHERE pay = 450;"},
]
_READING = (sqlite3.SQLITE_SELECT, sqlite3.SQLITE_READ, sqlite3.SQLITE_FUNCTION)
CLIENT = AsyncOpenAI(base_url="http://127.0.0.1", api_key="unused")


def database() -> sqlite3.Connection:
    """A model writes the queries, so they may only read, and cannot recurse."""
    draw, staff = random.Random(0), []
    for name in NAMES.split():
        where = draw.choice(CITIES.split()), draw.choice(JOBS.split())
        staff.append((name, *where, draw.randint(20, 65), draw.randint(100, 999)))
    connection = sqlite3.connect(":memory:")
    connection.execute("CREATE TABLE staff(name, city, job, age, pay)")
    connection.executemany("INSERT INTO staff VALUES (?, ?, ?, ?, ?)", staff)
    connection.set_authorizer(lambda action, *_: 0 if action in _READING else sqlite3.SQLITE_DENY)
    return connection


async def answer(row: dict[str, Any], base_url: str, api_key: str) -> float:
    """Score 1 if the model's query finds the same rows as the one in the data."""
    client = CLIENT.with_options(base_url=base_url, api_key=api_key)
    messages = [*OPENING, {"role": "user", "content": row["input"]}]
    with contextlib.closing(database()) as staff:
        for _ in range(2):
            reply = await client.chat.completions.create(
                model="policy", messages=messages, stop=";"
            )
            query = reply.choices[0].message
            try:
                found = Counter(staff.execute(query.content))
            except (sqlite3.Error, ValueError) as error:
                messages += [query, {"role": "user", "content": f"Error: {error}"}]
            else:
                return float(found == Counter(staff.execute(row["output"])))
    return 0.0
