"""Use it as: harbor run --env agentenv_harbor:AgentenvEnvironment."""

from .environment import AgentenvEnvironment

__all__ = ["AgentenvEnvironment"]
