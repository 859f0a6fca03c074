"""A published model calls a tool, reads its result and fills a schema, through real clients."""

import json
from pathlib import Path

import anthropic
import openai
import pydantic
import pytest
from huggingface_hub import hf_hub_download, try_to_load_from_cache
from support.server import serve
from support.web import ANY_PORT, http_client

MODEL_ID = "ibm-granite/granite-4.0-350m"
FILES = ["config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json"]
FILES += ["chat_template.jinja", "model.safetensors"]
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
ABOUT = {"name": "get_temperature", "description": "Gives the temperature in a city."}
QUESTION = {"role": "user", "content": "How warm is it in Bern?"}
RESULT = '{"celsius": 17}'
FACTS = [{"role": "user", "content": "Ada is 36 years old. Give her name and age as JSON."}]


class Person(pydantic.BaseModel):
    name: str
    age: int


@pytest.fixture(scope="module")
def http():
    paths = [try_to_load_from_cache(MODEL_ID, n) or hf_hub_download(MODEL_ID, n) for n in FILES]
    flags = {"http_address": ANY_PORT, "served_model_name": "granite", "kv_cache_bytes": "128MiB"}
    with serve(Path(paths[0]).parent, **flags) as server, http_client(server.process) as client:
        yield client


@pytest.fixture(scope="module")
def client(http):
    url = http.base_url.join("/v1")
    return openai.OpenAI(base_url=url, api_key="unused", max_retries=0, http_client=http)


def test_chat_completions(client):
    tools = [{"type": "function", "function": ABOUT | {"parameters": CITY}}]
    settings = {"model": "granite", "temperature": 0, "max_tokens": 30}
    [choice] = client.chat.completions.create(messages=[QUESTION], tools=tools, **settings).choices
    [call] = choice.message.tool_calls
    assert (choice.finish_reason, call.function.name) == ("tool_calls", "get_temperature")
    assert json.loads(call.function.arguments) == {"city": "Bern"}
    result = {"role": "tool", "tool_call_id": call.id, "content": RESULT}
    messages = [QUESTION, choice.message, result]
    [choice] = client.chat.completions.create(messages=messages, tools=tools, **settings).choices
    assert "17" in choice.message.content

    parsed = client.chat.completions.parse(messages=FACTS, response_format=Person, **settings)
    assert parsed.choices[0].message.parsed == Person(name="Ada", age=36)


def test_responses(client):
    tools = [{"type": "function"} | ABOUT | {"parameters": CITY}]
    settings = {"model": "granite", "temperature": 0, "max_output_tokens": 30}
    with client.responses.stream(input=[QUESTION], tools=tools, **settings) as stream:
        [call] = stream.get_final_response().output
    assert json.loads(call.arguments) == {"city": "Bern"}
    result = {"type": "function_call_output", "call_id": call.call_id, "output": RESULT}
    answer = client.responses.create(input=[QUESTION, call, result], tools=tools, **settings)
    assert "17" in answer.output_text

    parsed = client.responses.parse(input=FACTS, text_format=Person, **settings)
    assert parsed.output_parsed == Person(name="Ada", age=36)


def test_anthropic_messages(http):
    tools = [ABOUT | {"input_schema": CITY}]
    settings = {"model": "granite", "max_tokens": 30, "extra_body": {"temperature": 0}}
    own = anthropic.DefaultHttpxClient(trust_env=False)
    options = {"api_key": "unused", "max_retries": 0, "http_client": own}
    with anthropic.Anthropic(base_url=str(http.base_url), **options) as client:
        with client.messages.stream(messages=[QUESTION], tools=tools, **settings) as stream:
            said = stream.get_final_message()
        [call] = said.content
        assert (said.stop_reason, call.input) == ("tool_use", {"city": "Bern"})
        result = {"type": "tool_result", "tool_use_id": call.id, "content": RESULT}
        messages = [QUESTION, {"role": "assistant", "content": said.content}]
        messages.append({"role": "user", "content": [result]})
        assert (
            "17"
            in client.messages.create(messages=messages, tools=tools, **settings).content[0].text
        )

        parsed = client.messages.parse(messages=FACTS, output_format=Person, **settings)
        assert parsed.parsed_output == Person(name="Ada", age=36)
