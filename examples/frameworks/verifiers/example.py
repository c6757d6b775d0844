"""A rollout of verifiers has an agent add up a file. docs/frameworks.md says how to run it.

usage: example.py ADDRESS

The agent's loop runs inside the sandbox, and calls the model through this process. ADDRESS is where it reaches this
machine.
"""

import asyncio
import json
import sys
from pathlib import Path

import verifiers.v1 as vf
from aiohttp import web
from aiohttp.test_utils import RawTestServer
from verifiers.v1.interception import InterceptionServer, InterceptionServerConfig
from verifiers.v1.interception.tunnel import CustomTunnelConfig
from verifiers.v1.runtimes import E2BConfig

AMOUNTS = Path(__file__).parent.parent / "amounts.txt"
COMMAND = "awk '{ sum += $1 } END { print sum }' amounts.txt >total.txt"
PORT = 8765


class AddUp(vf.Task[vf.TaskData]):
    async def setup(self, trace: vf.Trace[vf.TaskData], runtime: vf.Runtime) -> None:
        await runtime.write("amounts.txt", AMOUNTS.read_bytes())

    @vf.reward
    async def right_total(self, trace: vf.Trace[vf.TaskData], runtime: vf.Runtime) -> float:
        trace.info["total"] = int(await runtime.read("total.txt"))
        return float(trace.info["total"] == sum(map(int, AMOUNTS.read_text().split())))


async def scripted_model(request: web.BaseRequest) -> web.Response:
    """Streams chat completions as OpenAI does: first a call of the tool, and then the last word."""
    if request.method != "POST":
        raise web.HTTPNotFound
    function = {"name": "bash", "arguments": json.dumps({"command": COMMAND})}
    call = {"index": 0, "id": "1", "type": "function", "function": function}
    if (await request.json())["messages"][-1]["role"] == "tool":
        choice = {"delta": {"role": "assistant", "content": "Done."}, "finish_reason": "stop"}
    else:
        choice = {"delta": {"role": "assistant", "tool_calls": [call]}, "finish_reason": "tool_calls"}
    chunk = {"id": "1", "object": "chat.completion.chunk", "created": 0, "model": "scripted"}
    event = json.dumps(chunk | {"choices": [{"index": 0, **choice}]})
    return web.Response(text=f"data: {event}\n\ndata: [DONE]\n\n", content_type="text/event-stream")


async def main(address: str) -> None:
    # Without this, verifiers would open a tunnel through Prime Intellect's service.
    direct = InterceptionServerConfig(tunnel=CustomTunnelConfig(url=f"http://{address}:{PORT}", port=PORT))
    async with RawTestServer(scripted_model) as model, InterceptionServer(direct, requires_tunnel=True) as interception:
        # Put a real model and its endpoint in their place.
        client = vf.EvalClientConfig(base_url=str(model.make_url("/v1")), api_key_var="MODEL_API_KEY")
        agent = vf.Agent(
            vf.AgentConfig(model="scripted", client=client, runtime=E2BConfig()), interception=interception
        )
        data = vf.TaskData.model_validate({"prompt": "Write the sum of amounts.txt to total.txt."})
        trace = await agent.run(AddUp(data))
    if not trace.ok:
        sys.exit(str(trace.errors))
    print("reward:", trace.reward)
    print("total:", trace.info["total"])


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
