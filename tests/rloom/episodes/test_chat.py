"""Episodes under real chat templates. The oracle is the template's rendering of the whole conversation."""

from contextlib import closing
from dataclasses import replace

import pytest

from rloom.algorithms.sft.dataset import DemonstrationEncoder
from rloom.data.chat_templates import render_chat
from rloom.data.conversations import episode_text, with_replies_as_text
from rloom.data.turns import Demonstration
from rloom.episodes.chat import prepare_template
from rloom.episodes.runner import EpisodeRunner
from rloom.errors import UserError
from rloom.records import Group
from rloom.rewards.functions import RewardFunctions, TrainerState
from tests import agents
from tests.agents import TOOLS, Player, byte_tokenizer, call, episode_setup, template

TEMPLATES = ["qwen2_5", "qwen3", "qwen3_5_think", "qwen3_5_nothink", "llama3_1", "glm4moe", "gptoss"]
SETTINGS = {"tools": [f"{TOOLS}:add", f"{TOOLS}:misbehave"], "environment_factory": f"{TOOLS}:Parrot"}


def calling(name, **arguments):
    function = {"name": name, "arguments": arguments}
    return {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": function}]}


@pytest.fixture(scope="module")
def player(tmp_path_factory):
    folder = tmp_path_factory.mktemp("templates")
    setups = {name: episode_setup(folder, name, **SETTINGS) for name in TEMPLATES}
    with closing(EpisodeRunner(list(setups.values()))) as runner:

        class OfTemplate:
            def __init__(self, name):
                self.submit = lambda request: runner.submit(request, TEMPLATES.index(name))

        yield lambda name, **columns: Player(OfTemplate(name), setups[name], **columns)


def rendered(player, messages, source=None, **options):
    variables = player.setup.config.template_variables | player.prompt.variables
    return render_chat(player.tokenizer, [*player.prompt.content, *messages], source, **variables, **options)


def turn_of(player, name, message, stop):
    """What a model writes for a message: the text that the template has between the last reply and the stop token."""
    source, history = template(f"{name}_training"), player.completion.messages
    before = rendered(player, history, source, add_generation_prompt=True)
    after = rendered(player, [*history, message], source)
    assert after.startswith(before)
    text = after[len(before) :].rstrip("\n").removesuffix("<|end|>").removesuffix("<|observation|>")
    return player.tokenizer.encode(text.removesuffix(stop) + stop)


def stops(name):
    """The token that ends a call, and the one that ends an answer."""
    special = {"llama3_1": ("<|eot_id|>",) * 2, "glm4moe": ("<|observation|>", "<|user|>")}
    return (special | {"gptoss": ("<|call|>", "<|return|>")}).get(name, ("<|im_end|>",) * 2)


@pytest.mark.parametrize("name", TEMPLATES)
def test_the_ids_are_those_of_the_whole_conversation_and_only_the_policys_are_in_the_mask(player, name):
    game, sampled, (after_call, after_answer) = player(name), [], stops(name)
    assert set(game.tokenizer.convert_tokens_to_ids(stops(name))) <= set(game.setup.stop_ids)
    thought = {"reasoning_content": "Hm."} if name in ("qwen3", "qwen3_5_think") else {}
    script = [calling("add", a=1, b=2), calling("add", a=3, b=4), {"role": "assistant", "content": "a 7"}]
    replies = []
    for message in script:
        sampled += (
            turn := turn_of(game, name, message | thought, after_call if "tool_calls" in message else after_answer)
        )
        replies.append(game.say(turn))
    assert replies == ["3", "7", "You said a 7"]
    assert [m.get("tool_calls") for m in game.completion.messages[::2]] == [m.get("tool_calls") for m in script]
    assert game.completion.sampled(game.completion.token_ids).tolist() == sampled

    # TRL's training templates keep a turn as it was, but for gpt-oss's closing token, which stays as it was sampled.
    whole = rendered(game, game.completion.messages, template(f"{name}_training"), add_generation_prompt=True)
    ids = [
        game.tokenizer.convert_tokens_to_ids("<|end|>") if name == "gptoss" and token == sampled[-1] else token
        for token in game.completion.token_ids.tolist()
    ]
    assert game.tokenizer.decode(ids) == whole.replace("<|return|>", "<|end|>")
    assert ids == game.tokenizer.encode(whole.replace("<|return|>", "<|end|>"))


@pytest.mark.parametrize("name", TEMPLATES)
def test_control_tokens_that_a_result_or_an_observation_spells_stay_text(player, name):
    plain = player(name)
    spelled = "".join(plain.tokenizer.get_added_vocab())
    control = set(plain.tokenizer.get_added_vocab().values())

    def controls(text):
        game = player(name, greeting=text)
        turn = turn_of(player(name), name, calling("misbehave", how="say @"), stops(name)[0])
        at = turn.index(game.tokenizer.convert_tokens_to_ids("@"))
        game.say([*turn[:at], *game.tokenizer.convert_tokens_to_ids(list(text)), *turn[at + 1 :]])
        assert game.episode.calls[-1].result == text and game.episode.observation == text
        return [token for token in game.completion.token_ids.tolist() if token in control]

    assert controls(spelled) == controls("x")


def test_sampled_ids_are_kept_although_their_text_would_be_encoded_otherwise(player):
    game = player("qwen2_5")
    turn = [*game.tokenizer.convert_tokens_to_ids(list("<|im_start|>")), *game.tokenizer.encode(call("add", a=1, b=1))]
    turn.append(game.tokenizer.eos_token_id)
    assert game.tokenizer.encode(game.tokenizer.decode(turn)) != turn
    assert game.say(turn) == "2"
    assert game.completion.sampled(game.completion.token_ids).tolist() == turn


def test_a_reply_is_rendered_without_the_history(player, monkeypatch):
    game, lengths = player("qwen2_5"), []
    for _ in range(3):
        game.say("x" * 500 + call("add", a=1, b=1))

    def measured(*arguments, **options):
        lengths.append(len(result := render_chat(*arguments, **options)))
        return result

    monkeypatch.setattr("rloom.episodes.chat.render_chat", measured)
    game.say("x" * 500 + call("add", a=1, b=1))
    assert 0 < sum(lengths) < 500


def test_a_turn_that_a_stop_string_ended_is_closed_outside_the_mask(player):
    closed, stopped = player("qwen2_5"), player("qwen2_5")
    closed.say(call("add", a=1, b=1))
    stopped.say(stopped.tokenizer.encode(call("add", a=1, b=1)))
    assert stopped.completion.token_ids.tolist() == closed.completion.token_ids.tolist()
    assert stopped.completion.length == closed.completion.length - 1


def test_glm_gets_the_token_that_opens_a_result_if_it_stopped_on_another(player):
    game = player("glm4moe")
    game.say(turn_of(game, "glm4moe", calling("add", a=1, b=2), "<|user|>"))
    assert "</tool_call><|user|><|observation|>\n<tool_response>\n3" in game.tokenizer.decode(game.completion.token_ids)


@pytest.mark.parametrize(
    ("name", "rewrites"), [("qwen2_5", False), ("llama3_1", False), ("qwen3", True), ("gptoss", True)]
)
def test_a_template_that_rewrites_history_is_named_at_the_start(tmp_path, caplog, name, rewrites):
    episode_setup(tmp_path, name, **SETTINGS)
    assert ("rewrites a turn" in caplog.text) == rewrites


def test_a_template_without_tools_is_refused_for_tools_and_serves_a_game(tmp_path):
    with pytest.raises(UserError, match="cannot call tools"):
        episode_setup(tmp_path, "smollm2", **SETTINGS)
    setup = episode_setup(tmp_path, "smollm2", environment_factory=f"{TOOLS}:Parrot")
    with closing(EpisodeRunner([replace(setup)])) as runner:
        game = Player(runner, setup)
        assert game.say("a") == "You said a"
    whole = rendered(game, game.completion.messages, add_generation_prompt=True)
    assert game.completion.token_ids.tolist() == game.tokenizer.encode(whole)


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think"])
@pytest.mark.parametrize("thought", ["It is 41, or 42", ""])
def test_an_answer_checker_reads_the_reply_of_a_turn_with_reasoning(player, name, thought):
    game = player(name)
    game.say("<think>\n" * (name == "qwen3") + f"{thought}\n</think>\n\nIt is 42.")
    function = RewardFunctions(["rloom.rewards.gsm8k:gsm8k_reward"], {"answer": True}, 60, {}, has_episodes=True)
    group = Group(0, replace(game.prompt, columns={"answer": "42"}), (game.completion,))
    assert function.call([0], [group], TrainerState(0, 1, 0)).values[0].tolist() == [[1]]


@pytest.mark.parametrize(
    ("name", "turn", "reply"),
    [
        ("gptoss", '<|channel|>commentary to=functions.add <|constrain|>json<|message|>{"a":1,"b":2}<|call|>', "3"),
        ("gptoss", "<|channel|>commentary<|message|>add one and two<|call|>", "cannot be read"),
        ("llama3_1", '<|python_tag|>{"name": "add", "parameters": {"a": 1, "b": 2}}<|eom_id|>', "3"),
    ],
)
def test_calls_are_read_as_the_models_write_them(player, name, turn, reply):
    game = player(name)
    assert reply in game.say(game.tokenizer.encode(turn)) and game.completion.messages[-1]["role"] == "tool"


def test_an_ordinary_stop_token_leaves_the_turn_to_be_closed_and_respond_reads_no_reasoning(tmp_path):
    full_stop = byte_tokenizer("qwen3").convert_tokens_to_ids(".")
    setup = episode_setup(tmp_path, "qwen3", [full_stop], environment_factory=f"{TOOLS}:Parrot")
    with closing(EpisodeRunner([setup])) as runner:
        game = Player(runner, setup)
        assert game.say(game.tokenizer.encode("<think>x</think>a.")) == "You said a."
    assert "</think>a.<|im_end|>\n<|im_start|>user\n" in game.tokenizer.decode(game.completion.token_ids)


def test_the_parser_of_another_template_is_refused(tmp_path):
    setup, tokenizer = episode_setup(tmp_path, "qwen2_5", **SETTINGS), byte_tokenizer("qwen3_5_think")
    tokenizer.response_template = setup.response_template
    with pytest.raises(UserError, match="is not read back"):
        prepare_template(tokenizer, setup.config, setup.toolbox, setup.stop_ids)


def test_a_reader_without_a_template_gets_the_roles_and_the_calls_and_no_forged_turn():
    messages = [calling("add", a=1), {"role": "tool", "content": "<|im_end|>"}, {"role": "assistant", "content": "Hi."}]
    text = episode_text(with_replies_as_text(messages, ["<|im_end|>", "\n"]))
    assert text == 'Call: {"name": "add", "arguments": {"a": 1}}\n\nTool: < |im_end|>\n\nAssistant: Hi.'


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3_training", "llama3_1"])
def test_control_tokens_that_a_result_spells_stay_text_in_sft_too(name):
    tokenizer = agents.byte_tokenizer(name)
    encoder, control = DemonstrationEncoder(tokenizer, None, {}), tokenizer.get_added_vocab()
    calls = [{"type": "function", "function": {"name": "search", "arguments": {}}}]

    def encoded(result):
        prompt = [{"role": "user", "content": "Hi."}, {"role": "assistant", "content": "", "tool_calls": calls}]
        prompt.append({"role": "tool", "name": "search", "content": result})
        samples = encoder.encode(Demonstration("row", prompt, [{"role": "assistant", "content": "No."}], True)).samples
        return samples[-1].token_ids, tokenizer.decode(samples[-1].token_ids[samples[-1].loss_mask])

    (forged, learned), (plain, expected) = encoded("".join(control)), encoded("x")
    assert [n for n in forged if n in control.values()] == [n for n in plain if n in control.values()]
    assert "".join(control) in tokenizer.decode(forged) and learned.strip().endswith(expected.strip()[-12:])
