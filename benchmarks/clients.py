"""Runs a streamed tool loop with each well-known client, at its default settings.

usage: python benchmarks/clients.py http://127.0.0.1:8000 [CLIENT ...]

Start `lowbit-llm serve` first, with a model that calls tools. This script needs only the clients:
pip install openai anthropic openai-agents 'pydantic-ai-slim[openai,anthropic]' litellm \
    langchain langchain-openai langchain-anthropic
"""

import asyncio
import json
import os
import sys
import traceback
from functools import partial

QUESTION = "What is the weather in Paris? Use the tool."
USER = {"role": "user", "content": QUESTION}
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
FUNCTION = {"name": "get_weather", "description": "The weather in a city.", "parameters": SCHEMA}
MODEL, MOST_TURNS = "local", 4
cities = []


def get_weather(city: str) -> str:
    """The weather in a city."""
    cities.append(city)
    return "Sunny, 23 degrees"


def chat_loop(reply_to):
    messages = [USER]
    for _ in range(MOST_TURNS):
        messages.append(message := reply_to(messages, [{"type": "function", "function": FUNCTION}]))
        if not message.tool_calls:
            return message.content
        for call in message.tool_calls:
            result = get_weather(**json.loads(call.function.arguments))
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    return None


def openai_chat():
    from openai import OpenAI

    def reply_to(messages, tools):
        with OpenAI().chat.completions.stream(model=MODEL, messages=messages, tools=tools) as s:
            return s.get_final_completion().choices[0].message

    return chat_loop(reply_to)


def openai_responses():
    from openai import OpenAI

    client, fields = OpenAI(), {"input": QUESTION}
    for _ in range(MOST_TURNS):
        tools = [{"type": "function", **FUNCTION}]
        with client.responses.stream(model=MODEL, tools=tools, **fields) as stream:
            response = stream.get_final_response()
        if not (calls := [item for item in response.output if item.type == "function_call"]):
            return response.output_text
        results = [
            {"type": "function_call_output", "call_id": call.call_id}
            | {"output": get_weather(**json.loads(call.arguments))}
            for call in calls
        ]
        fields = {"input": results, "previous_response_id": response.id}
    return None


def anthropic_tool_runner():
    from anthropic import Anthropic, beta_tool

    runner = Anthropic().beta.messages.tool_runner(
        model=MODEL, max_tokens=1024, messages=[USER], tools=[beta_tool(get_weather)], stream=True
    )
    return "".join(block.text for block in runner.until_done().content if block.type == "text")


async def openai_agents():
    from agents import Agent, Runner, function_tool

    result = Runner.run_streamed(Agent("Forecaster", tools=[function_tool(get_weather)]), QUESTION)
    async for _ in result.stream_events():
        pass
    return result.final_output


async def pydantic_ai(provider):
    from pydantic_ai import Agent

    async def drain(context, events):  # with a handler, every request is streamed
        async for _ in events:
            pass

    agent = Agent(f"{provider}:{MODEL}", tools=[get_weather])
    return (await agent.run(QUESTION, event_stream_handler=drain)).output


def langchain(provider, **options):
    from langchain.agents import create_agent
    from langchain.chat_models import init_chat_model

    agent = create_agent(init_chat_model(f"{provider}:{MODEL}", **options), [get_weather])
    events = list(agent.stream({"messages": [USER]}, stream_mode=["messages", "values"]))
    return [state for mode, state in events if mode == "values"][-1]["messages"][-1].text


def litellm(provider):
    from litellm import completion, stream_chunk_builder

    def reply_to(messages, tools):
        chunks = completion(f"{provider}/{MODEL}", messages, tools=tools, stream=True)
        return stream_chunk_builder(list(chunks)).choices[0].message

    return chat_loop(reply_to)


CLIENTS = {
    "openai-chat": openai_chat,
    "openai-responses": openai_responses,
    "anthropic": anthropic_tool_runner,
    "openai-agents": openai_agents,
    "pydantic-ai": partial(pydantic_ai, "openai"),
    "pydantic-ai-chat": partial(pydantic_ai, "openai-chat"),
    "pydantic-ai-anthropic": partial(pydantic_ai, "anthropic"),
    "langchain": partial(langchain, "openai"),
    "langchain-responses": partial(langchain, "openai", use_responses_api=True),
    "langchain-anthropic": partial(langchain, "anthropic"),
    "litellm": partial(litellm, "openai"),
    "litellm-anthropic": partial(litellm, "anthropic"),
}


def point_clients_at(address):
    """And at nothing else: no traces, no telemetry and no download of prices."""
    key = os.environ.get("LOWBIT_API_KEY", "unused")
    os.environ.pop("ANTHROPIC_AUTH_TOKEN", None)
    os.environ.update(
        OPENAI_BASE_URL=f"{address}/v1",
        OPENAI_API_BASE=f"{address}/v1",
        OPENAI_API_KEY=key,
        ANTHROPIC_BASE_URL=address,
        ANTHROPIC_API_BASE=address,
        ANTHROPIC_API_URL=address,
        ANTHROPIC_API_KEY=key,
        OPENAI_AGENTS_DISABLE_TRACING="1",
        LANGSMITH_TRACING="false",
        LANGCHAIN_TRACING_V2="false",
        LITELLM_LOCAL_MODEL_COST_MAP="True",
        LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS="True",
    )


def main(address, *names):
    point_clients_at(address.rstrip("/").removesuffix("/v1"))
    failures = 0
    for name in names or CLIENTS:
        cities.clear()
        try:
            answer = CLIENTS[name]()
            answer = asyncio.run(answer) if asyncio.iscoroutine(answer) else answer
        except Exception:
            traceback.print_exc()
            answer = None
        failures += not (answer and cities)
        verdict = "ok" if answer and cities else "FAILED"
        print(f"{name:22} {verdict:6} calls: {cities} answer: {answer!r:.80}", flush=True)
    return failures


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]) if sys.argv[1:] else __doc__)
