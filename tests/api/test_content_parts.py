"""A message's content as a list of parts: text reaches the template, and all else is refused."""

import shutil

import grpc
import pytest
from support.api import ROOT, fails_with, pb
from support.checkpoints import save_byte_tokenizer, save_checkpoint
from support.server import scratch_folder, serve
from support.web import ANY_PORT, http_client
from transformers import AutoTokenizer

TEXTS = [{"type": "text", "text": " one "}, {"type": "text", "text": "two"}]
MEDIA = {
    "image_url": {"url": "data:image/png;base64,AAAA"},
    "image": "AAAA",
    "input_audio": {"data": "AAAA", "format": "wav"},
    "video_url": {"url": "data:video/mp4;base64,AAAA"},
    "file": {"file_data": "AAAA"},
}
INVALID = grpc.StatusCode.INVALID_ARGUMENT


@pytest.fixture(scope="module")
def model():
    model = save_checkpoint(scratch_folder())
    save_byte_tokenizer(model)
    shutil.copy(ROOT / "tests/data/chat/parts.jinja", model / "chat_template.jinja")
    return model


@pytest.fixture(scope="module")
def server(model):
    with serve(model, threads=1, http_address=ANY_PORT) as server:
        yield server


def over_http(server, **message):
    body = {"messages": [{"role": "user"} | message], "max_tokens": 1, "return_token_ids": True}
    with http_client(server.process) as http:
        return http.post("/v1/chat/completions", json=body)


def over_grpc(server, **message):
    messages = [pb.ChatMessage(role="user", **message)]
    return server.generate(pb.Prompt(messages=messages, sampling=pb.Sampling(max_tokens=1)))[0]


def test_text_parts_give_the_prompt_of_transformers(model, server):
    expected = AutoTokenizer.from_pretrained(model).apply_chat_template(
        [{"role": "user", "content": TEXTS}], add_generation_prompt=True, return_dict=False
    )
    assert over_http(server, content=TEXTS).json()["choices"][0]["prompt_token_ids"] == expected
    assert over_grpc(server, parts=TEXTS).usage.prompt_tokens == len(expected)


@pytest.mark.parametrize("kind", MEDIA)
def test_any_other_part_is_refused_by_name(server, kind):
    reason = f'type: only text is supported, not "{kind}"'
    for message, words in [
        ({"content": [*TEXTS, {"type": kind, kind: MEDIA[kind]}]}, f"content[2].{reason}"),
        ({"content": [{kind: MEDIA[kind]}]}, f"content[0].{kind}: is not supported"),
        ({"content": "See", kind: MEDIA[kind]}, f"{kind}: is not supported"),
    ]:
        response = over_http(server, **message)
        assert response.status_code == 400
        assert response.json()["error"]["message"] == f"messages[0].{words}"
    with fails_with(INVALID, f"prompts[0].messages[0].parts[2].{reason}"):
        over_grpc(server, parts=[*TEXTS, {"type": kind}])


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (["one"], "content[0]: must be an object"),
        ([{"text": "one"}], "content[0].type: is required"),
        ([{"type": "text"}], "content[0].text: is required"),
        (TEXTS * 8193, "16386 parts are over the limit of 16384"),
    ],
    ids=range(4),
)
def test_malformed_parts_are_refused(server, content, words):
    response = over_http(server, content=content)
    assert response.status_code == 400 and words in response.json()["error"]["message"]


def test_a_message_has_content_or_parts(server):
    with fails_with(INVALID, "messages[0].parts: give content or parts, not both"):
        over_grpc(server, content="one", parts=TEXTS)
