#!/usr/bin/env python3
"""Has OpenAI's Python client talk to a mock on loopback, which hands each body to the command.

Usage: check-openai-client.py PATH_TO_GGML_SAMPLER [FILE_FOR_THE_BODIES]
It needs the packages `openai` and `pydantic`. tests/tools/openai.jsonl holds the bodies of one run.
"""

import json
import subprocess
import sys
import threading
from enum import Enum
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from typing import Any, Literal

import openai
from pydantic import BaseModel, Field

BODIES: list[str] = []


class Mock(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        body = self.rfile.read(int(self.headers["Content-Length"])).decode()
        BODIES.append(body)
        command = [sys.argv[1], "generate", "--request", "-", "--json"]
        line = json.loads(subprocess.run(command, input=body, text=True, stdout=subprocess.PIPE, check=True).stdout)
        message = {"role": "assistant", "content": line["text"] or None, "tool_calls": line["tool_calls"] or None}
        choice = {"index": 0, "message": message, "finish_reason": line["finish_reason"]}
        reply = {"id": "1", "object": "chat.completion", "created": 0, "model": "any", "choices": [choice]}
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(reply).encode())


class Unit(str, Enum):
    CELSIUS = "celsius"
    FAHRENHEIT = "fahrenheit"


class Forecast(BaseModel):
    """The weather in a city."""

    city: str = Field(max_length=20)
    days: int = Field(ge=1, le=7)
    unit: Unit | None


class Sky(BaseModel):
    cover: Literal["clear", "cloudy"]
    degrees: int = Field(ge=-50, le=50)


class Report(BaseModel):
    days: list[Sky] = Field(min_length=1, max_length=2)


def main() -> None:
    server = HTTPServer(("127.0.0.1", 0), Mock)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    url = f"http://127.0.0.1:{server.server_port}/v1"
    client = openai.OpenAI(base_url=url, api_key="none", max_retries=0, http_client=openai.DefaultHttpxClient(trust_env=False))
    common: dict[str, Any] = {"model": "any", "seed": 1, "temperature": 0.7, "max_completion_tokens": 200}
    tools = [openai.pydantic_function_tool(Forecast)]
    messages: list[Any] = [
        {"role": "developer", "content": "Be brief."},
        {"role": "user", "content": [{"type": "text", "text": "Two days of weather for Oslo, please."}]},
    ]

    asked = client.chat.completions.parse(
        messages=messages, tools=tools, tool_choice="required", parallel_tool_calls=False, **common
    ).choices[0]
    [call] = asked.message.tool_calls or []
    assert asked.finish_reason == "tool_calls" and isinstance(call.function.parsed_arguments, Forecast)

    messages += [asked.message, {"role": "tool", "tool_call_id": call.id, "content": "Clear, 3 degrees."}]
    answer = client.chat.completions.parse(
        messages=messages, tools=tools, tool_choice="none", response_format=Report, **common
    ).choices[0]
    assert isinstance(answer.message.parsed, Report)

    print(f"openai {openai.__version__}: {call.function.parsed_arguments!r}, then {answer.message.parsed!r}")
    for path in sys.argv[2:]:
        Path(path).write_text("".join(body + "\n" for body in BODIES))


if __name__ == "__main__":
    main()
