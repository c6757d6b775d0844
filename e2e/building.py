"""What the tests of template builds share."""

from typing import Any

from e2b import Template
from harness import Server, eventually


def build(recipe: Any, name: str, **more: Any) -> tuple[Any, list[str]]:
    """Return the build and its log."""
    log: list[str] = []
    return Template.build(recipe, name, on_build_logs=lambda entry: log.append(entry.message), **more), log


def outcome(started: Any) -> Any:
    """Wait for a build in the background."""

    def ended() -> Any:
        status = Template.get_build_status(started)
        return status.status.value in ("ready", "error") and status

    return eventually(ended, "the build has ended")


def delete_templates(server: Server, *also: str) -> None:
    server.kill_all()
    for template in server.request("GET", "/templates").body:
        if not template["public"]:
            server.cli("template", "rm", template["templateID"])
    for name in also:
        server.request("DELETE", f"/templates/{name}")
