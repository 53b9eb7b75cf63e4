"""An agent of the `openai-agents` package, written as that package's manual shows."""

from agents import Agent, OpenAIProvider, RunConfig, Runner, function_tool
from agents import set_tracing_disabled as disable_tracing
from openai import AsyncOpenAI

disable_tracing(True)


@function_tool
def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


ADDER = Agent(name="Adder", instructions="You add.", tools=[add])
TRIAGE = Agent(name="Triage", instructions="You hand off.", handoffs=[ADDER])


async def solve(row, base_url, api_key):
    client = AsyncOpenAI(base_url=base_url, api_key=api_key)
    provider = OpenAIProvider(openai_client=client, use_responses=row.get("responses", True))
    config = RunConfig(model="policy", model_provider=provider)
    if row.get("stream"):
        result = Runner.run_streamed(TRIAGE, row["input"], run_config=config)
        async for _ in result.stream_events():
            pass
    else:
        result = await Runner.run(TRIAGE, row["input"], run_config=config)
    return (result.last_agent is ADDER) + 0.5 * result.final_output.startswith(row["output"])
