"""A deep agent of LangChain adds up a file. docs/frameworks.md says how to run it."""

from pathlib import Path
from typing import Any, Self

from deepagents import create_deep_agent
from e2b import Sandbox
from langchain_core.language_models import GenericFakeChatModel
from langchain_core.messages import AIMessage, HumanMessage, ToolCall
from langchain_e2b import E2BSandbox

AMOUNTS = Path(__file__).parent.parent / "amounts.txt"
PROGRAM = "print(sum(map(int, open('amounts.txt'))))"


class ScriptedModel(GenericFakeChatModel):
    def bind_tools(self, *_: Any, **__: Any) -> Self:
        return self


def call(tool: str, **args: str) -> AIMessage:
    return AIMessage("", tool_calls=[ToolCall(name=tool, args=args, id=tool)])


SCRIPT = [
    call("write_file", file_path="/home/user/add.py", content=PROGRAM),
    call("execute", command="python3 add.py >total.txt"),
    AIMessage("Done."),
]
# Put the name of a real model in its place.
MODEL = ScriptedModel(messages=iter(SCRIPT))


def main() -> None:
    with Sandbox.create("base") as sandbox:
        backend = E2BSandbox(sandbox=sandbox)
        backend.upload_files([("/home/user/amounts.txt", AMOUNTS.read_bytes())])
        agent = create_deep_agent(model=MODEL, backend=backend)
        agent.invoke({"messages": [HumanMessage("Write the sum of amounts.txt to total.txt.")]})
        print("total:", int(sandbox.files.read("total.txt")))


if __name__ == "__main__":
    main()
