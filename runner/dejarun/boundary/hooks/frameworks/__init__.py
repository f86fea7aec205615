"""Hooks into agent frameworks: the tools that they run, and the memory that they keep."""

# Each framework's module, and the function that patches it once it has been imported.
HOOKS = {
    "langchain_core.tools.base": "frameworks.tools.langchain:patch",
    "langgraph.pregel.main": "frameworks.tools.langchain:patch_graph",
    "langgraph.checkpoint.base": "frameworks.memory.checkpointers:patch",
    "langgraph.store.base": "frameworks.memory.stores:patch",
    "pydantic_ai.toolsets.function": "frameworks.tools.pydantic_ai:patch",
    "agents.agent": "frameworks.tools.openai_agents:patch",
    "agents.computer": "frameworks.tools.openai_agents:patch_computer",
    "agents.memory.session": "frameworks.memory.sessions:patch",
    "agents.memory.sqlite_session": "frameworks.memory.sessions:patch_sqlite",
    "agents.run": "frameworks.memory.sessions:patch_runner",
    "google.adk.tools.base_tool": "frameworks.tools.adk:patch",
    "google.adk.sessions.base_session_service": "frameworks.memory.adk:patch_sessions",
    "google.adk.memory.base_memory_service": "frameworks.memory.adk:patch_memories",
}
