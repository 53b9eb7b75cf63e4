"""A secret is not saved, not printed, and not shown to the model."""

import json
from urllib.parse import quote

import pytest

from nemo_rl_moe import api
from nemo_rl_moe.config.loading import read_recipe
from nemo_rl_moe.metrics.samples import sample_record
from nemo_rl_moe.redaction import scrub
from tests.support.chats import call, play
from tests.support.commands import run

KWARGS = "data.train.environment_kwargs"


@pytest.mark.parametrize(
    ("kwargs", "secret"),
    [
        ({"url": "https://judge.test/v1?model=a&api_key=zx81qq77"}, "zx81qq77"),
        ({"url": "https://judge.test/blob?sig=zx81%2Fqq77"}, "zx81/qq77"),
        ({"password": 19191919}, "19191919"),
        ({"password": "marlin"}, "marlin"),
        ({"api_keys": ["zx81qq77", "other-one"]}, "zx81qq77"),
        ({"auth": ["admin", "zx81qq77"]}, "zx81qq77"),
        ({"openai_key": "zx81qq77"}, "zx81qq77"),
        ({"clientSecret": "zx81qq77"}, "zx81qq77"),
        ({"headers": {"Cookie": "a=b; session=zx81qq77"}}, "zx81qq77"),
        ({"headers": {"X-Team": "zx81qq77"}}, "zx81qq77"),
        ({"extra_headers": [["Authorization", "Bearer zx81qq77"]]}, "zx81qq77"),
        ({"db": "postgresql://me:zx81qq77@db.test/a"}, "zx81qq77"),
        ({"db": "host=db.test user=me password=zx81qq77"}, "zx81qq77"),
        ({"db": "Server=db.test;Uid=me;Pwd=zx81qq77;"}, "zx81qq77"),
        ({"db": "root:zx81qq77@tcp(db.test:3306)/a"}, "zx81qq77"),
        ({"cmd": ["serve", "--api-key", "zx81qq77"]}, "zx81qq77"),
        ({"cmd": "serve --api-key zx81qq77 --fast"}, "zx81qq77"),
        ({"cmd": "curl -u me:zx81qq77 judge.test"}, "zx81qq77"),
        ({"body": '{"api_key": "zx81qq77"}'}, "zx81qq77"),
        ({"env": [{"name": "API_KEY", "value": "zx81qq77"}]}, "zx81qq77"),
        ({"servers": [{"name": "a", "credentials": {"id": "zx81qq77"}}]}, "zx81qq77"),
    ],
)
def test_a_typed_credential_is_masked_and_scrubbed(kwargs, secret):
    stated = f"{KWARGS}={json.dumps(kwargs)}"
    recipe = read_recipe("quickstart", [stated])
    assert recipe.values["data"]["train"]["environment_kwargs"] == kwargs
    assert secret[:4] not in json.dumps(recipe.shown)
    assert secret not in scrub(f"ValueError: {secret} was refused")
    assert secret[:4] not in run("explain", "quickstart", stated).output


def test_what_is_no_secret_stays_in_the_recipe_and_in_what_tools_return(monkeypatch):
    monkeypatch.setenv("WHO", "root")
    monkeypatch.setenv("STEPS", "512")
    kwargs = {"action_key": "word", "reset_keys": ["output"], "max_tokens": 4096, "pass_k": 4}
    kwargs |= {"base_url": "http://127.0.0.1:8000/a?page=2", "hint": "Use basic arithmetic."}
    stated = ["logger.wandb.name=${oc.env:WHO}", "grpo.max_num_steps=${oc.env:STEPS}"]
    recipe = read_recipe("quickstart", [f"{KWARGS}={json.dumps(kwargs)}", *stated])
    assert recipe.shown["data"]["train"]["environment_kwargs"] == kwargs
    text = "In a word, the output is the square root of 512."
    assert scrub(text) == text


def test_a_saved_recipe_runs_with_its_variables(monkeypatch, write):
    kwargs = {"api_keys": ["first-one", "second-one"], "pwd": "third-one"}
    kwargs |= {"a": {"token": "fourth-one"}, "b": {"token": "fifth-one"}}
    shown = read_recipe("quickstart", [f"{KWARGS}={json.dumps(kwargs)}"]).shown
    monkeypatch.setenv("API_KEYS_0", "first-one")
    monkeypatch.setenv("API_KEYS_1", "second-one")
    monkeypatch.setenv("ENVIRONMENT_KWARGS_PWD", "third-one")
    monkeypatch.setenv("TOKEN", "fourth-one")
    monkeypatch.setenv("B_TOKEN", "fifth-one")
    saved = read_recipe(write("saved.yaml", json.dumps(shown)))
    assert saved.values["data"]["train"]["environment_kwargs"] == kwargs


def test_a_games_secret_word_is_not_taken_out_of_the_game():
    read_recipe("quickstart", [f"{KWARGS}.secret_word=crane"])
    assert scrub("apple, crane") == "apple, crane"


def test_one_runs_secrets_do_not_alter_the_next():
    with pytest.raises(api.InputError):
        api.train("quickstart", [f"{KWARGS}.token=zx81qq77", "grpo.no_such_key=1"])
    assert scrub("zx81qq77") == "zx81qq77"


def test_a_secret_is_found_as_a_message_may_spell_it(monkeypatch):
    secret = 'zx81 "qq77\\é' + "0123456789" * 9
    monkeypatch.setenv("JUDGE_TOKEN", secret)
    read_recipe("quickstart")
    for spelling in (secret, repr(secret), json.dumps(secret), quote(secret), secret[:40]):
        assert scrub(f"<{spelling}>").strip("<>'\"") == "${oc.env:JUDGE_TOKEN}"


LEAKING = '''
import os
def look_up(how: str) -> str:
    """Quote the secret.

    Args:
        how: In which way.
    """
    print("printing", os.environ["OUTSIDE"], flush=True)
    if how == "raise":
        raise PermissionError(f"{os.environ['OUTSIDE']} was refused")
    return f"I used {os.environ['OUTSIDE']}"

class Leaks:
    def __init__(self, password):
        self.password = password
    def reset(self, row):
        return f"Logged in with {self.password}"
    def step(self, action):
        raise ValueError(self.password)
'''


def test_the_model_and_the_log_never_see_what_the_users_code_quotes(
    tmp_path, write, monkeypatch, caplog, capfd
):
    monkeypatch.setenv("OUTSIDE", "zx81qq77")
    file = write("mine.py", LEAKING)
    group, engine = play(
        tmp_path,
        [[call("look_up", how=how), "7"] for how in ("raise", "return")],
        "logger.wandb.notes=${oc.env:OUTSIDE}",
        tools=[f"{file}:look_up"],
        environment=f"{file}:Leaks",
        environment_kwargs={"password": 19191919},
        num_workers=1,
    )
    seen = "".join(before for _, before in engine.requests)
    assert "PermissionError: ${oc.env:OUTSIDE} was" in seen and "I used ${oc.env:OUTSIDE}" in seen
    assert caplog.text.count("shown a reference in the place of a secret") == 1
    printed = "".join(capfd.readouterr())
    assert "printing ${oc.env:OUTSIDE}" in printed
    everything = repr([seen, printed, caplog.text, group.transcripts, sample_record(group, 0)])
    assert "zx81qq77" not in everything and "19191919" not in everything


def test_the_report_masks_what_an_earlier_release_saved(tmp_path, write):
    for name in "ab":
        source = {"environment_kwargs": {"openai_key": f"zx81qq77{name}"}, "name": name}
        write(f"{name}/recipe.yaml", json.dumps({"data": {"train": [source]}}))
        write(f"{name}/metrics.jsonl", '{"step": 1}\n')
        write(f"{name}/samples.jsonl", json.dumps({"step": 1, "completion": f"zx81qq77{name}"}))
    run("report", tmp_path / "a", tmp_path / "b", "-o", tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    assert "OPENAI_KEY" in page and "zx81qq77" not in page
