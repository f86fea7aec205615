"""An agent and a tool that reach an MCP server, at the URL that they are given."""

import agents
import mcp
import openai
from agents.mcp import MCPServerStreamableHttp

import dejarun

dejarun.configure(mcp={"crm": {"read": ["get_*"]}})


@dejarun.agent
async def answer(crm_url: str, model_url: str) -> str:
    async with (
        MCPServerStreamableHttp({"url": crm_url}) as crm,
        openai.AsyncOpenAI(base_url=model_url, api_key="unused") as client,
    ):
        model = agents.OpenAIChatCompletionsModel("test-model", client)
        agent = agents.Agent("support", model=model, mcp_servers=[crm])
        config = agents.RunConfig(tracing_disabled=True)
        return (await agents.Runner.run(agent, "Upgrade me.", run_config=config)).final_output


@dejarun.tool(effect="read")
async def ask(url: str, tool: str) -> dict:
    async with mcp.Client(url) as client:
        arguments = {"customer_id": "C-7", "plan": "pro"}
        return (await client.call_tool(tool, arguments)).structured_content
