"""A code agent of smolagents adds up some numbers. docs/frameworks.md says how to run it."""

from pathlib import Path
from typing import Any

from smolagents import ChatMessage, CodeAgent, MessageRole, Model

AMOUNTS = Path(__file__).parent.parent / "amounts.txt"


class ScriptedModel(Model):
    def __init__(self, *cells: str) -> None:
        super().__init__()
        self.cells = iter(cells)

    def generate(self, *_: Any, **__: Any) -> ChatMessage:
        return ChatMessage(MessageRole.ASSISTANT, f"<code>{next(self.cells)}</code>")


# Put a real model in its place. The second cell uses what the first has left in the interpreter.
MODEL = ScriptedModel("import pandas; column = pandas.Series(amounts)", "final_answer(int(column.sum()))")


def main() -> None:
    amounts = [int(line) for line in AMOUNTS.read_text().split()]
    with CodeAgent(tools=[], model=MODEL, executor_type="e2b") as agent:
        total = agent.run("Add up the amounts.", additional_args={"amounts": amounts})
    print("total:", total)


if __name__ == "__main__":
    main()
