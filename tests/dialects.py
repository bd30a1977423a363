"""Random conversations with tools, written in each dialect and container that users' data comes in."""

import csv
import json
from pathlib import Path

import pandas
import pyarrow
import trl
from datasets import Dataset
from pyarrow import parquet
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from tests import tiny

TEMPLATES = Path(trl.__file__).with_name("chat_templates")
TOOLS = {
    "weather": {"city": "string", "days": "integer"},
    "convert": {"amount": "number", "exact": "boolean"},
    "clock": {},
}
_VALUES = {"string": ["Łódź", 'a "b"', "007"], "integer": [0, 3], "number": [0.5, -2.25], "boolean": [True, False]}
_TEXTS = ["yes", "it's, well; 5\" long", "два\nlines", "NA", "[1, 2]", "a\\b {x}"]


def byte_tokenizer(template):
    """With one token for each byte, and the real chat template of this name."""
    core = Tokenizer(models.BPE({c: n for n, c in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(False, use_regex=False), decoders.ByteLevel()
    source = (TEMPLATES / f"{template}.jinja").read_text()
    return PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", eos_token="</s>", chat_template=source)


def schema(name, spell=str):
    properties = {key: {"type": spell(kind), "description": f"Its {key}."} for key, kind in TOOLS[name].items()}
    parameters = {"type": spell("object"), "properties": properties, "required": list(properties)}
    return {"name": name, "description": f"The {name}.", "parameters": parameters}


def random_conversation(random, most_calls):
    """Each text starts with a word of its own: LEARN where it is to be learned, and otherwise GIVEN."""
    numbers, turns = iter(range(100, 999)), []

    def text(learned=False):
        return f"{'LEARN' if learned else 'GIVEN'}{next(numbers)} {random.choice(_TEXTS)}"

    def answer(learned, calls=()):
        reasoning = text(learned) if random.random() < 0.5 else ""
        content = "" if calls else text(learned)
        return {"role": "assistant", "text": content, "reasoning": reasoning, "calls": calls, "learned": learned}

    names = [name for name in TOOLS if name == "weather" or random.random() < 0.6]
    exchanges = random.randint(1, 3)
    for exchange in range(exchanges):
        turns.append({"role": "user", "text": text()})
        for _ in range(random.choice([0, 1, 1, 2])):
            called = random.choices(names, k=random.randint(1, most_calls))
            calls = [(name, {k: random.choice(_VALUES[kind]) for k, kind in TOOLS[name].items()}) for name in called]
            turns.append(answer(random.random() < 0.8, calls))
            turns.append({"role": "tool", "results": [(name, {"found": text()}) for name in called]})
        turns.append(answer(exchange == exchanges - 1 or random.random() < 0.6))
    return {"system": text() if random.random() < 0.5 else "", "turns": turns, "tools": names}


def _dumps(value):
    return json.dumps(value, ensure_ascii=False)


def _each(conversation, user, assistant, tool):
    """Write the turns. `tool` gives a list, since most dialects have a message for each result."""
    writers = {"user": lambda t: [user(t["text"])], "assistant": lambda t: [assistant(t)], "tool": tool}
    return [message for turn in conversation["turns"] for message in writers[turn["role"]](turn)]


def _with_system(conversation, messages, role="system", wrap=str):
    return [{"role": role, "content": wrap(conversation["system"])}] * bool(conversation["system"]) + messages


def transformers_form(conversation, reasoning_key="reasoning_content", mark=("weight", 0)):
    def assistant(turn):
        calls = [{"type": "function", "function": {"name": n, "arguments": a}} for n, a in turn["calls"]]
        extras = {reasoning_key: turn["reasoning"], "tool_calls": calls}
        message = {"role": "assistant", "content": turn["text"]} | {k: v for k, v in extras.items() if v}
        return message | ({} if turn["learned"] else dict([mark]))

    messages = _each(
        conversation,
        lambda text: {"role": "user", "content": text},
        assistant,
        lambda turn: [{"role": "tool", "name": name, "content": _dumps(result)} for name, result in turn["results"]],
    )
    tools = [{"type": "function", "function": schema(name)} for name in conversation["tools"]]
    return {"messages": _with_system(conversation, messages), "tools": tools}


def openai(conversation):
    row, ids, open_ids = transformers_form(conversation, "reasoning"), (f"call{n:05}" for n in range(1, 99)), []
    for message in row["messages"]:
        for call in message.get("tool_calls", []):
            call["id"], message["content"] = next(ids), None
            call["function"]["arguments"] = json.dumps(call["function"]["arguments"], separators=(",", ":"))
            open_ids.append(call["id"])
        if message["role"] == "tool":
            message["tool_call_id"] = open_ids.pop(0)
            del message["name"]
        message["role"] = message["role"].replace("system", "developer")
    return row


def verl(conversation):
    row = transformers_form(conversation, "thinking", ("loss_mask", 0))
    return row | {"messages": [message | {"role": message["role"].title()} for message in row["messages"]]}


def sharegpt(conversation):
    def assistant(turn):
        extras = {} if turn["learned"] else {"training": False}
        if not turn["calls"]:
            reasoning = {"reasoning_content": turn["reasoning"]} if turn["reasoning"] else {}
            return {"from": "gpt", "value": turn["text"]} | reasoning | extras
        calls = [{"name": name, "arguments": arguments} for name, arguments in turn["calls"]]
        thought = f"<think>\n{turn['reasoning']}\n</think>\n\n" if turn["reasoning"] else ""
        return {"from": "function_call", "value": thought + _dumps(calls if calls[1:] else calls[0])} | extras

    messages = _each(
        conversation,
        lambda text: {"from": "human", "value": text},
        assistant,
        lambda turn: [{"from": "observation", "value": _dumps(result)} for _, result in turn["results"]],
    )
    tools = _dumps([schema(name) for name in conversation["tools"]])
    return {"conversations": messages, "system": conversation["system"], "tools": tools}


def llama_factory(conversation):
    def parts(text, kind="text"):
        return [{"type": kind, "value": text}] * bool(text)

    def assistant(turn):
        calls = [part for n, a in turn["calls"] for part in parts(_dumps({"name": n, "arguments": a}), "tool_call")]
        content = parts(turn["reasoning"], "reasoning") + parts(turn["text"]) + calls
        return {"role": "assistant", "content": content, "loss_weight": float(turn["learned"])}

    messages = _each(
        conversation,
        lambda text: {"role": "user", "content": parts(text), "loss_weight": 0.0},
        assistant,
        lambda turn: [{"role": "tool", "content": parts(_dumps(result))} for _, result in turn["results"]],
    )
    tools = [_dumps(schema(name)) for name in conversation["tools"]]
    return {"messages": _with_system(conversation, messages, wrap=parts), "tools": tools}


def gemini(conversation):
    def assistant(turn):
        parts = [{"text": turn["reasoning"], "thought": True}] * bool(turn["reasoning"])
        parts += [{"functionCall": {"name": n, "args": a}} for n, a in turn["calls"]] or [{"text": turn["text"]}]
        return {"role": "model", "parts": parts} | ({} if turn["learned"] else {"weight": 0})

    def tool(turn):
        return [
            {"role": "user", "parts": [{"functionResponse": {"name": n, "response": r}} for n, r in turn["results"]]}
        ]

    contents = _each(conversation, lambda text: {"role": "user", "parts": [{"text": text}]}, assistant, tool)
    system = {"parts": [{"text": conversation["system"]}]} if conversation["system"] else None
    tools = [{"functionDeclarations": [schema(name, str.upper) for name in conversation["tools"]]}]
    return {"systemInstruction": system, "contents": contents, "tools": tools}


def anthropic(conversation):
    def assistant(turn):
        parts = [{"type": "thinking", "thinking": turn["reasoning"]}] * bool(turn["reasoning"])
        calls = [{"type": "tool_use", "name": n, "input": a} for n, a in turn["calls"]]
        content = parts + (calls or [{"type": "text", "text": turn["text"]}])
        return {"role": "assistant", "content": content, "train": turn["learned"]}

    def tool(turn):
        return [
            {"role": "user", "content": [{"type": "tool_result", "content": _dumps(r)} for _, r in turn["results"]]}
        ]

    messages = _each(
        conversation, lambda text: {"role": "user", "content": [{"type": "text", "text": text}]}, assistant, tool
    )
    tools = [schema(name) for name in conversation["tools"]]
    tools = [{"input_schema" if key == "parameters" else key: v for key, v in tool.items()} for tool in tools]
    return {"system": conversation["system"], "messages": messages, "tools": tools}


DIALECTS = [transformers_form, openai, verl, sharegpt, llama_factory, gemini, anthropic]


def _spelled(rows):
    return [{k: _dumps(v) if isinstance(v, list | dict) else v for k, v in row.items()} for row in rows]


def _json_list(rows, path):
    path.write_text(json.dumps(rows, indent=1), encoding="utf-8")


def _csv(rows, path):
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(_spelled(rows))


CONTAINERS = {
    "rows.jsonl": lambda rows, path: tiny.write_jsonl(path, rows),
    "list.json": _json_list,
    "strings.jsonl": lambda rows, path: tiny.write_jsonl(path, _spelled(rows)),
    "json.csv": _csv,
    "pandas.csv": lambda rows, path: pandas.DataFrame(rows).to_csv(path),
    "exported.csv": lambda rows, path: Dataset.from_list(rows).to_csv(path),
    "exported.jsonl": lambda rows, path: Dataset.from_list(rows).to_json(path),
    "rows.parquet": lambda rows, path: parquet.write_table(pyarrow.Table.from_pylist(rows), path),
}
