"""Images as each client sends them, and the limits on them."""

import base64
import http.server
import json
import shutil
import threading

import numpy as np
import pytest

from causeway import LLM, EndpointHandler
from causeway.base.options import Options
from causeway.cli import terminal
from testbed import tiny
from tests.support import command, eventually, vision
from tests.support.server import gauges, serving
from tests.support.vision import Image, as_file, data_url, picture, user

openai, anthropic = map(pytest.importorskip, ("openai", "anthropic"))
PICTURE, QUESTION = picture(70, 30), "What is it?"
BASE64 = base64.b64encode(as_file(PICTURE)).decode()
pytestmark = pytest.mark.xdist_group("images")


class Files(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(self.path)
        elsewhere = f"http://localhost:{self.server.server_port}/secret"
        target = {"/near": "/picture", "/far": elsewhere}.get(self.path)
        self.send_response(302 if target else 200)
        self.send_header("Location", target)
        self.end_headers()
        self.wfile.write(as_file(PICTURE))

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def files():
    with http.server.HTTPServer(("127.0.0.1", 0), Files) as server:
        server.asked, server.host = [], f"127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    vision.build(folder := tmp_path_factory.mktemp("llava"), "llava")
    return folder


@pytest.fixture(scope="module")
def server(folder, files):
    limits = {"max_images": 2, "max_image_bytes": "50KB", "max_image_pixels": 10**6}
    with serving(EndpointHandler(folder, image_hosts=[files.host], **limits)) as client:
        yield client


@pytest.fixture(scope="module")
def expected(server):
    replies = server.handler.llm.chat(
        [[user(one, QUESTION)] for one in (PICTURE, picture(70, 30, 1))],
        temperature=0,
        max_tokens=6,
    )
    assert replies[0].text != replies[1].text
    return replies[0].text


def ask(server, *urls):
    parts = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
    messages = [{"role": "user", "content": [*parts, {"type": "text", "text": QUESTION}]}]
    body = {"messages": messages, "temperature": 0, "max_tokens": 6}
    return server.post("/v1/chat/completions", json=body)


def test_each_protocols_form(server, expected):
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none")
    parts = [{"type": "input_image", "image_url": data_url(PICTURE)}]
    parts.append({"type": "input_text", "text": QUESTION})
    asked = {"model": "any", "temperature": 0}
    given = [{"role": "user", "content": parts}]
    texts = [client.responses.create(input=given, max_output_tokens=6, **asked).output_text]
    source = {"type": "base64", "media_type": "image/png", "data": BASE64}
    parts = [{"type": "image", "source": source}, {"type": "text", "text": QUESTION}]
    message = anthropic.Anthropic(base_url=server.url, api_key="none").messages.create(
        messages=[{"role": "user", "content": parts}], max_tokens=6, model="any", extra_body=asked
    )
    texts.append(message.content[0].text)
    texts.append(ask(server, data_url(PICTURE)).json()["choices"][0]["message"]["content"])
    for inputs in ({"text": QUESTION, "images": BASE64}, [user(data_url(PICTURE), QUESTION)]):
        reply = server.post("/", json={"inputs": inputs, "parameters": {"max_new_tokens": 6}})
        assert reply.is_success, reply.text
        texts.append(reply.json()[0]["generated_text"])
    assert {text.strip() for text in texts} == {expected.strip()}


@pytest.mark.slow
def test_a_path_in_python_on_the_command_line_and_in_a_job(folder, server, expected, tmp_path):
    parquet = pytest.importorskip("pyarrow.parquet")
    import pyarrow

    PICTURE.save(path := tmp_path / "it.png")
    assert server.handler.llm.chat([user(str(path), QUESTION)], max_tokens=6).text == expected
    cells = [{"bytes": as_file(PICTURE), "path": None}, {"bytes": None, "path": "it.png"}]
    cells.append({"bytes": b"broken", "path": None})
    table = pyarrow.table({"question": [QUESTION] * 3, "image": cells})
    parquet.write_table(table, tmp_path / "in.parquet")
    length = ["--max-new-tokens", "6"]
    shown = command("run", folder, QUESTION, "--image", path, *length)
    assert shown.stdout.strip() == terminal.harmless(expected).strip()
    command(
        "batch",
        folder,
        "--input",
        tmp_path / "in.parquet",
        "--output",
        tmp_path / "out.jsonl",
        *length,
    )
    rows = list(map(json.loads, (tmp_path / "out.jsonl").read_text().split("\n")[:-1]))
    assert [row.get("generated_text") for row in rows] == [expected, expected, None]
    assert "is damaged" in rows[2]["error"]


def test_only_the_operators_hosts_are_asked(server, files, expected, tmp_path):
    near = ask(server, f"http://{files.host}/near").json()
    assert near["choices"][0]["message"]["content"] == expected
    PICTURE.save(path := tmp_path / "it.png")
    unnamed = f"http://localhost:{files.server_port}/secret"
    disguised = f"http://{files.host}@localhost:{files.server_port}/secret"
    for url in (f"http://{files.host}/far", unnamed, disguised, str(path), path.as_uri()):
        assert ask(server, url).status_code == 400
    assert "/secret" not in files.asked


@pytest.mark.parametrize(
    ("urls", "message"),
    [
        ([data_url(as_file(PICTURE)[:200])], "is damaged"),
        ([data_url(b"%!PS-Adobe-3.0 EPSF-3.0")], "not one of JPEG"),
        ([data_url(bytes(60_000))], "max_image_bytes"),
        ([data_url(Image.new("1", (3000, 3000)))], "max_image_pixels"),
        ([data_url(PICTURE)] * 3, "max_images"),
        (["data:image/png;base64,é"], "must be a data URL"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_image_is_its_requests_400(server, urls, message):
    reply = ask(server, *urls)
    assert reply.status_code == 400
    assert message in reply.json()["error"]["message"]


def test_rotation_cmyk_and_16_bits():
    from causeway.service.image_files import decode

    def seen(image, *format, **settings):
        return np.asarray(decode(as_file(image, *format, **settings), "", Options()).convert("RGB"))

    exif = Image.Exif()
    exif[0x0112] = 6  # it is to be turned clockwise
    np.testing.assert_array_equal(seen(PICTURE.rotate(90, expand=True), exif=exif), PICTURE)
    np.testing.assert_array_equal(seen(PICTURE.convert("CMYK"), "TIFF"), PICTURE)
    grey = np.asarray(PICTURE.convert("L"))
    deep = Image.fromarray(grey.astype(np.uint16) * 257)
    np.testing.assert_array_equal(seen(deep)[..., 0], grey)


def test_text_goes_on_while_an_image_is_encoded_and_a_client_that_leaves_stops_it(server, expected):
    httpx = pytest.importorskip("httpx")
    tower, modules, going = (
        server.handler.llm._service.images._plain.tower._model,
        [],
        threading.Event(),
    )
    layer = next(module for name, module in tower.named_modules() if name.endswith("fc1"))
    with layer.register_forward_hook(lambda *_: modules.append(going.wait(30))):
        for seed in (7, 8):  # the second waits behind the first
            hasty = httpx.Client(base_url=server.url, timeout=0.5)
            with hasty, pytest.raises(httpx.ReadTimeout):
                ask(hasty, data_url(picture(9, 9, seed)))
        assert ask(server).status_code == 200
        eventually(lambda: gauges(server)["inf_queue_size"] == 1)
        going.set()
        eventually(lambda: gauges(server)["inf_queue_size"] == 0)
    assert modules == [True]


@pytest.mark.slow
def test_real_checkpoint_describes_a_picture_through_the_openai_client(tmp_path):
    from huggingface_hub import snapshot_download
    from PIL import ImageDraw

    name, image = tmp_path / "model", Image.new("RGB", (640, 90), "white")
    files = snapshot_download("HuggingFaceTB/SmolVLM-256M-Instruct", ignore_patterns="onnx/*")
    shutil.copytree(files, name)
    tiny.edit_json(
        name / "preprocessor_config.json", size={"longest_edge": 512}
    )  # one tile of five
    ImageDraw.Draw(image).ellipse((280, 5, 360, 85), fill="red")
    transformers = vision.transformers
    processor = transformers.AutoProcessor.from_pretrained(name)
    model = transformers.AutoModelForImageTextToText.from_pretrained(name, dtype="float32")
    inputs = vision.inputs_of(processor, [user(image, QUESTION)])
    made = model.generate(**inputs, max_new_tokens=12, do_sample=False)
    made = made[0, inputs["input_ids"].shape[1] :]
    parts = [{"type": "image_url", "image_url": {"url": data_url(image)}}]
    messages = [{"role": "user", "content": [*parts, {"type": "text", "text": QUESTION}]}]
    with serving(EndpointHandler(LLM(name, dtype="float32"))) as server:
        client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none")
        reply = client.chat.completions.create(
            model="any", messages=messages, temperature=0, max_tokens=12
        )
    assert reply.usage.prompt_tokens == inputs["input_ids"].shape[1]
    expected = processor.decode(made, skip_special_tokens=True)
    assert reply.choices[0].message.content.strip() == expected.strip()
