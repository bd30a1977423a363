"""Which arguments are secrets, and that those are neither stored nor shown."""

import json

import pytest
import yaml
from pydantic import ValidationError

from jobs.cli import main
from rloom.config.inference import EvaluateConfig, PrepareConfig, ScoreConfig
from rloom.config.loading import dump_config, load_config, log_secrets, public_settings
from rloom.config.scoring import RewardFactory
from rloom.config.secrets import comparable
from rloom.errors import UserError
from rloom.report.pages import flat_settings
from rloom.report.run import Run
from rloom.rewards.lookup import load_function, sources_of
from rloom.runs.fingerprint import fingerprint_of
from tests import run_folders

OLD, NEW = "Zq8hush41vXw7TTp", "Mk3mute52aYr9BBc"

# In each, `@@` stands for the secret.
SECRETS = [
    *({name: "@@"} for name in ("api_key", "apiKey", "OPENAI_API_KEY", "api_key_2", "api_key_backup", "password")),
    *({name: "@@"} for name in ("hf_token", "token", "key", "judge_key", "client_secret", "db_pass", "passphrase")),
    {"judge_key": "@@!#"},
    {"judge_key": "550e8400-e29b-@@"},
    {"api_keys": ["@@", "x@@"]},
    {"auth": ("me", "@@")},
    {"judges": [{"model": "m", "access_token": "@@"}]},
    {"headers": {"Authorization": "Basic @@", "Accept": "text/plain"}},
    {"headers": [["X-Api-Key", "@@"]]},
    {"command": ["grade", "--api-key", "@@"]},
    {"command": "grade --api-key=@@ --strict"},
    {"url": "postgres://me:@@@db.example/rows"},
    {"url": "redis://:@@@db.example:6379"},
    {"url": "https://me:a/b#@@@host.example/v1"},
    {"url": "https://@@@host.example/v1"},
    {"mirrors": [{"at": "https://host.example/v1?lang=en&key=@@"}]},
    {"dsn": "host=db user=me password=@@"},
    {"options": '{"model": "m", "api_key": "@@"}'},
    {"client": "Client(model='m', password='@@')"},
    {"anything": "sk-proj-@@"},
    {"anything": "Bearer @@"},
]
SETTINGS = [
    ("max_tokens", 2048, 4096),
    ("stop_token", "<|im_end|>", "</s>"),
    ("stop_token", "END_OF_TURN_1", "END_OF_TURN_2"),
    ("token", "<|im_end|>", "wait"),
    ("tokens", ["wait", "so"], ["hmm"]),
    ("eos_token_id", 151643, 151645),
    ("answer_key", "ABCD1234ABCD", "ABCD1234ABCE"),
    ("key", "ground_truth_v2", "reward_model.ground_truth"),
    ("lookup_key", "data/keys1.json", "data/keys2.json"),
    ("model_key", "gpt-4o-mini", "Qwen2.5-7B"),
    ("task_keys", ["gsm8k-hard"], ["math500/level5"]),
    ("image", "docker://python:3.11@sha256:0a1b", "docker://python:3.12@sha256:0a1b"),
    ("keywords", ["gpt4-turbo"], ["gpt5-turbo"]),
    ("tokenizer", "Qwen/Qwen2.5-7B", "Qwen/Qwen3-8B"),
    ("author", "Agent-007-x", "Agent-008-x"),
    ("monkey", "Capuchin-1234", "Capuchin-1235"),
    ("secret_word", "banana", "cherry"),
    ("leaked_secret", -1.0, -2.0),
    ("use_auth", True, False),
    ("first_pass", "strict", "lenient"),
    ("api_key_env", "FIRST_KEY", "SECOND_KEY"),
    ("headers", {"X-Model": "small"}, {"X-Model": "large"}),
    ("model", "sk-learn-baseline", "sk-learn-boosted"),
    ("url", "http://host.example:8000/model@v1", "http://host.example:8000/other@v1"),
    ("url", "https://me:pw@a.example/model@v1", "https://me:pw@b.example/model@v1"),
    ("url", "https://host.example/?lang_code=en&sort_key=a", "https://host.example/?lang_code=de&sort_key=a"),
]


def holding(arguments, secret):
    return json.loads(json.dumps(arguments).replace("@@", secret, 2))


def config_of(arguments):
    return load_config(ScoreConfig, {"reward_funcs": [{"name": "a:b", "kwargs": arguments}]})


def fingerprint(**arguments):
    return fingerprint_of(config_of(arguments))


@pytest.mark.parametrize("arguments", SECRETS, ids=str)
def test_a_secret_is_neither_stored_nor_shown_and_a_new_one_is_no_change(arguments, tmp_path, caplog):
    config, clear = config_of(holding(arguments, OLD)), [{"name": "a:b", "kwargs": holding(arguments, OLD)}]
    log_secrets(config)
    assert "The secret in `reward_funcs.0.kwargs." in caplog.text
    page = flat_settings(Run(run_folders.write(tmp_path, {"reward_funcs": clear})))  # as the first release stored it
    shown = dump_config(config), public_settings(config), fingerprint_of(config), config, page, caplog.text
    assert "hush" not in str(shown)
    assert fingerprint_of(config) == fingerprint(**holding(arguments, NEW))
    assert fingerprint_of(config) == comparable({"reward_funcs": clear}) == comparable(fingerprint_of(config))
    with pytest.raises(UserError, match=r"`reward_funcs\.0\.kwargs\..*` held a secret.*\$\{env:NAME\}"):
        load_config(ScoreConfig, yaml.safe_load(dump_config(config)))


@pytest.mark.parametrize(("name", "value", "other"), SETTINGS, ids=str)
def test_a_setting_that_only_sounds_like_a_secret_is_a_change(name, value, other):
    assert fingerprint(**{name: value}) != fingerprint(**{name: other})
    if "me:pw" not in str(value):
        assert load_config(ScoreConfig, yaml.safe_load(dump_config(config_of({name: value})))) == config_of(
            {name: value}
        )


def test_a_file_under_the_name_of_a_key_counts_by_its_content(tmp_path):
    seen = []
    for text in ("A B", "B A"):
        (tmp_path / "answers.txt").write_text(text)
        seen.append(fingerprint(grading_key=str(tmp_path / "answers.txt")))
    assert seen[0] != seen[1]


def test_the_other_mappings_that_are_passed_on_lose_their_secrets_but_a_templates_variables_do_not():
    def config(secret):
        settings = {"judge": {"url": "http://judge.example", "model": "m", "request": {"api_key": secret}}}
        settings |= {"rollout": {"engine": "vllm", "engine_kwargs": {"hf_token": secret}}}
        return load_config(EvaluateConfig, settings, {"chat_template_kwargs": {"secret": "banana"}})

    assert "hush" not in dump_config(config(OLD))
    assert fingerprint_of(config(OLD)) == fingerprint_of(config(NEW))
    assert fingerprint_of(config(OLD))["chat_template_kwargs"] == {"secret": "banana"}


def test_a_variable_is_stored_by_its_name_and_counts_by_value_unless_it_may_hold_a_secret(monkeypatch):
    named = {"api_key": "${env:A}", "db": "postgres://me:${env:B}@db.example", "dsn": "${env:C}", "model": "${env:D}"}

    def with_values(**values):
        for name, value in ({"A": OLD, "B": OLD, "C": f"mysql://me:{OLD}@db.example", "D": "small"} | values).items():
            monkeypatch.setenv(name, value)
        return fingerprint(**named)

    first = with_values()
    assert load_config(ScoreConfig, yaml.safe_load(dump_config(config_of(named)))) == config_of(named)
    assert "hush" not in str(first) and "small" not in str(first)
    assert first == with_values(A=NEW, B=NEW, C=f"mysql://me:{NEW}@db.example")
    literal = {"api_key": OLD, "db": f"postgres://me:{OLD}@db.example", "dsn": f"mysql://me:{OLD}@db.example"}
    assert first == fingerprint(**named | literal)
    assert first != with_values(D="large")
    for variable, counts in {
        "JUDGE_KEY": False,
        "DB_PASSWORD": False,
        "AUTHOR_MODEL": True,
        "MAX_TOKENS": True,
        "MAX_NEW_TOKENS": True,
    }.items():
        seen = [with_values(**{variable: value}) and fingerprint(a=f"${{env:{variable}}}") for value in ("1", "2")]
        assert (seen[0] != seen[1]) == counts, variable
    assert first != with_values(C=f"mysql://me:{OLD}@other.example")


def test_a_factory_gets_the_coordinators_variable_or_else_its_nodes(monkeypatch):
    arguments = {"a": ["Bearer ${env:FIRST}"], "b": "${env:SECOND}", "c": "$${env:FIRST} ${other}"}
    entry = RewardFactory(name="rloom.errors:UserError", kwargs=arguments)
    monkeypatch.setattr("rloom.errors.UserError", lambda **given: lambda: given)
    monkeypatch.setenv("FIRST", "coordinator's")
    sources = sources_of([entry])
    with pytest.raises(UserError, match="variable SECOND, which is not set"):
        load_function(entry, sources)
    monkeypatch.setenv("FIRST", "node's")
    monkeypatch.setenv("SECOND", "node's")
    assert load_function(entry, sources)() == {
        "a": ["Bearer coordinator's"],
        "b": "node's",
        "c": "${env:FIRST} ${other}",
    }


def test_the_traceback_of_a_factory_holds_no_secret(tmp_path, monkeypatch):
    source = "def make(**given):\n    raise ValueError(given, given['url'].split(':')[2].split('@')[0])"
    (tmp_path / "failing.py").write_text(source)
    monkeypatch.setenv("WHATEVER", "hush-from-a-variable")
    arguments = {"password": "hush\\'quoted", "url": "ftp://me:hush-in-a-url@host", "x": "${env:WHATEVER}", "n": "kept"}
    with pytest.raises(UserError, match=r"(?s)line 2, in make.*ValueError.*kept") as raised:
        load_function(RewardFactory(name=f"{tmp_path}/failing.py:make", kwargs=arguments))
    assert "hush" not in str(raised.value)


@pytest.mark.parametrize(
    "flags",
    [
        ["--reward_funcs", "{nam: 'a:b', kwargs: {api_key: hush}}"],
        ["--reward_funcs", "{name: 'a:b', kwargs: {api_key: *hush}}"],
        ["--reward_funcs", "{name: 'a:b', kwargs: {api_key: !hush }}"],
        ["--reward_funcs", "a:b", "--seed", "1", "api_key=hush"],
        ["--reward_funcs", "a:b", "--reward_weights", "{kwargs: {api_key: hush}}"],
        ["--judge.request", "[{api_key: hush}]"],
    ],
)
def test_a_mistake_in_the_flags_repeats_no_secret(flags, capsys):
    assert main(["evaluate", *flags]) == 2
    assert "hush" not in str(capsys.readouterr())


def test_a_config_class_repeats_no_secret():
    with pytest.raises(ValidationError) as raised:
        PrepareConfig(kwargs={"api_key": "hush"})
    assert "hush" not in str(raised.value)
