"""A registered model with a chat template answers OpenAI's requests, and still takes texts."""

import json
import os
from contextlib import contextmanager

import mlflow
import pandas
import pytest
import transformers

from tests.support import real_models, services
from tests.support.cases import case, load_model
from tests.support.commands import background, eventually
from unshard.flows.children import answers, free_port

pytestmark = pytest.mark.services
MESSAGES = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hello"}]
TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)


@contextmanager
def served(folder, uri):
    port, env = free_port(), {"MLFLOW_TRACKING_URI": f"sqlite:///{folder}/mlflow.db"}
    command = ["mlflow", "models", "serve", "-m", uri, "--env-manager", "local", "--port", port]
    with background(*command, cwd=folder, env=env) as server:
        eventually(lambda: answers(f"http://127.0.0.1:{port}/ping"), server)
        yield lambda request: services.post(f"http://127.0.0.1:{port}/invocations", request)


@pytest.fixture(scope="module")
def registered(tmp_path_factory):
    folder = tmp_path_factory.mktemp("chat")
    copy = case("gpt-qwen2-mlm-legacy").copy_to(folder)
    (copy.folder / "tokenizer" / "chat_template.jinja").write_text(TEMPLATE)
    return folder, services.register(folder, "chat", copy.source, folder / "out", **copy.options)


@pytest.fixture(scope="module")
def model(registered):
    mlflow.set_tracking_uri(f"sqlite:///{registered[0]}/mlflow.db")
    os.environ.pop("MLFLOW_TRACKING_URI")
    yield mlflow.pyfunc.load_model("models:/chat@champion")
    mlflow.set_tracking_uri(None)


@pytest.fixture(scope="module")
def greedy(registered):
    out = registered[1].out
    tokenizer = transformers.AutoTokenizer.from_pretrained(out)
    inputs = tokenizer.apply_chat_template(
        MESSAGES, add_generation_prompt=True, return_tensors="pt"
    )
    written = load_model(out).generate(**inputs, max_new_tokens=6, do_sample=False)
    return tokenizer.decode(written[0, -6:], skip_special_tokens=True)


def content(response):
    return response["choices"][0]["message"]["content"]


@pytest.mark.parametrize(
    ("given", "params"),
    [
        ({"messages": MESSAGES, "max_tokens": 6}, None),
        ({"messages": MESSAGES, "max_completion_tokens": 6, "model": "x", "n": 1}, None),
        ({"messages": MESSAGES}, {"max_tokens": 6, "temperature": 0}),
        (MESSAGES, {"max_new_tokens": 6}),
    ],
)
def test_it_answers_what_transformers_writes(given, params, model, greedy):
    response = model.predict(given, params=params)
    assert content(response) == greedy and response["usage"]["completion_tokens"] == 6
    assert response["choices"][0]["finish_reason"] == "length"


def test_temperature_seed_and_stop(model, greedy):
    request = {"messages": MESSAGES, "max_tokens": 6}
    one, same, other = (
        content(model.predict(request | {"temperature": 5, "seed": seed})) for seed in (1, 1, 2)
    )
    assert one == same and len({one, other, greedy}) == 3
    stopped = model.predict(request | {"stop": greedy[-2:]})
    assert content(stopped) == greedy.partition(greedy[-2:])[0]
    assert stopped["choices"][0]["finish_reason"] == "stop"


@pytest.mark.parametrize("key", [{"stream": True}, {"n": 2}, {"tools": [{}]}])
def test_what_it_cannot_do_is_not_dropped_in_silence(key, model):
    with pytest.raises(ValueError, match=f"does not take {next(iter(key))}"):
        model.predict({"messages": MESSAGES} | key)


def test_served_it_takes_its_example_messages_and_texts(registered, model, greedy):
    short = {"max_new_tokens": 3}
    texts = model.predict(["Hello", "One"], params=short)
    assert model.predict(pandas.DataFrame({"prompt": ["Hello", "One"]}), params=short) == texts
    assert model.predict("Hello", params=short) == texts[:1]
    (example,) = registered[0].rglob("serving_input_example.json")
    request = {"messages": MESSAGES, "max_tokens": 6, "temperature": 0}
    with served(registered[0], "models:/chat@champion") as ask:
        assert ask(json.loads(example.read_text()))["object"] == "chat.completion"
        assert content(ask(request)) == greedy
        assert content(ask({"inputs": request})["predictions"]) == greedy
        assert content(ask({"inputs": [request]})["predictions"][0]) == greedy
        for form in (
            {"inputs": ["Hello", "One"]},
            {"dataframe_split": {"data": [["Hello"], ["One"]]}},
        ):
            assert ask(form | {"params": short}) == {"predictions": texts}


@pytest.mark.hub
@pytest.mark.long
def test_smollm2_knows_the_capital_of_france(tmp_path):
    real_models.download_or_skip(real_models.SMOL)
    source, options = real_models.PACKINGS["SmolLM2-135M as NeMo torch_dist"][1](
        tmp_path / "source"
    )
    services.register(tmp_path, "smol", source, tmp_path / "out", **options)
    question = [{"role": "user", "content": "What is the capital of France?"}]
    with served(tmp_path, "models:/smol@champion") as ask:
        response = ask({"messages": question, "temperature": 0, "max_tokens": 40})
    assert "Paris" in content(response) and response["choices"][0]["finish_reason"] == "stop"
