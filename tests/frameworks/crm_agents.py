"""Frameworks that reach an MCP server, at the URL that they are given."""

import agents
import openai
from agents.mcp import MCPServerStreamableHttp

import dejarun

dejarun.configure(mcp={"crm": {"read": ["get_*"]}})


@dejarun.agent
async def agents_sdk_answer(crm_url: str, model_url: str) -> str:
    async with (
        MCPServerStreamableHttp({"url": crm_url}) as crm,
        openai.AsyncOpenAI(base_url=model_url, api_key="unused") as client,
    ):
        model = agents.OpenAIChatCompletionsModel("test-model", client)
        agent = agents.Agent("support", model=model, mcp_servers=[crm])
        config = agents.RunConfig(tracing_disabled=True)
        return (await agents.Runner.run(agent, "Upgrade me.", run_config=config)).final_output
