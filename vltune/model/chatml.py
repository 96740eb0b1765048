"""What a ChatML template does with thoughts and tools. Releases differ, so each is tried."""

import json
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import jinja2
from transformers.utils.chat_template_utils import render_jinja_template

from vltune.data.samples import NO_PLACE_FOR_REASONING, Sample, Turn
from vltune.errors import BadRow, fail


def render(template: str, chat: list[dict[str, Any]], **how: Any) -> str:
    try:
        (text,), _ = render_jinja_template([chat], chat_template=template, **how)
    except (jinja2.TemplateError, TypeError) as error:
        fail(f"the chat template of --model fails ({error}); copy it from the release")
    return text


# ----------------------------------------------------------------------------------------- thoughts


class TemplateTraits(NamedTuple):
    """How chat templates differ, with the Qwens as examples."""

    can_think: bool  # the last answer starts with a think block, if only an empty one
    must_think: bool  # no prompt closes that block for it: Qwen3-VL's Thinking releases
    keeps_thoughts: bool  # the earlier answers keep their blocks: 3.8
    trims_space: bool  # around answers and the system prompt: 3.5 and later
    effort: str  # what opens the system prompt when thinking is on: 3.8


def probe_template(template: str) -> TemplateTraits:
    """Try a template on a small chat, and see what it does."""
    chat = [
        {"role": "system", "content": " SYSTEM "},
        {"role": "user", "content": "?"},
        {"role": "assistant", "content": "!", "reasoning_content": "FIRST THOUGHT"},
        {"role": "user", "content": "?"},
        {"role": "assistant", "content": "!", "reasoning_content": "LAST THOUGHT"},
    ]
    whole = render(template, chat, enable_thinking=True)
    prompt = render(template, chat[:-1], enable_thinking=False, add_generation_prompt=True)

    must_think = prompt.endswith("<think>\n")
    return TemplateTraits(
        can_think="LAST THOUGHT" in whole or must_think,
        must_think=must_think,
        keeps_thoughts="FIRST THOUGHT" in whole,
        trims_space=" SYSTEM " not in whole,
        effort=whole.partition("SYSTEM")[0].partition("system\n")[2].strip(),
    )


def split_thought(text: str) -> tuple[str, str]:
    """What is in a text's think block, and the answer after it."""
    if "</think>" not in text:
        return "", text
    thought = text.partition("</think>")[0].rpartition("<think>")[2]
    return thought.strip("\n"), text.rpartition("</think>")[2].lstrip("\n")


def with_thoughts_apart(sample: Sample) -> Sample:
    """A think block typed into an answer is reasoning too, and is no part of what is scored."""
    turns = list(sample.turns)
    thoughts = list(sample.thoughts or [""] * len(turns))
    for i, turn in enumerate(turns):
        if turn.role == "assistant" and not thoughts[i]:
            thoughts[i], content = split_thought(turn.content)
            turns[i] = turn._replace(content=content)
    return replace(sample, turns=tuple(turns), thoughts=tuple(thoughts))


def require_place_for_thoughts(sample: Sample, traits: TemplateTraits) -> None:
    """Refuse a row of which the template would drop a part."""
    if any(sample.thoughts) and not traits.can_think:
        raise BadRow(NO_PLACE_FOR_REASONING)

    # It keeps only the first think block, and only what follows the last.
    for role, content, _ in sample.turns if traits.can_think else ():
        if role == "assistant" and "</think>" in content:
            opening = content.partition("</think>")[0].rpartition("<think>")[0]
            if opening.strip() or content.count("</think>") > 1:
                raise BadRow(
                    "an answer has text before or between think blocks; put one block first"
                )


def reasons(sample: Sample) -> bool:
    """Whether a sample's last answer comes with reasoning."""
    typed = split_thought(sample.turns[-1].content)[0]
    return bool("".join([typed, *sample.thoughts[-1:]]).strip())


# -------------------------------------------------------------------------------------------- tools

QUESTION = {"role": "user", "content": "?"}


def with_tools_written(sample: Sample, template: str) -> Sample:
    """Put calls into their answers' text, and make each run of results one turn."""
    if not sample.calls:
        return sample
    turns: list[Turn] = []
    thoughts = []
    for place, turn in enumerate(sample.turns):
        content = turn.content
        if sample.calls[place]:
            content = answer_with_calls(template, content, json.loads(sample.calls[place]))
        if turn.role == "tool":
            content = result_text(template, content)
        if turn.role == "tool" and turns[-1].role == "tool":
            turns[-1] = Turn("tool", f"{turns[-1].content}\n{content}")
            continue
        turns.append(turn._replace(content=content))
        thoughts.append(sample.thoughts[place] if sample.thoughts else "")
    return replace(sample, turns=tuple(turns), thoughts=tuple(thoughts), calls=())


def last_turn(text: str, role: str) -> str:
    return text.partition(f"?<|im_end|>\n<|im_start|>{role}\n")[2].rpartition("<|im_end|>")[0]


def answer_with_calls(template: str, content: str, calls: list[dict[str, Any]]) -> str:
    # OpenAI writes arguments as a string of JSON. Some templates want them as an object.
    if "arguments is string" not in template:
        calls = [call | {"arguments": as_object(call["arguments"])} for call in calls]
    answer: dict[str, Any] = {"role": "assistant", "content": content, "reasoning_content": ""}
    answer["tool_calls"] = [{"type": "function", "function": call} for call in calls]
    text = last_turn(render(template, [QUESTION, answer]), "assistant")
    if not all(call["name"] in text for call in calls):
        raise BadRow(
            "the chat template of --model has no place for `tool_calls`; copy the release's"
        )
    return text.removeprefix("<think>\n\n</think>\n\n")


def as_object(arguments: Any) -> dict[str, Any]:
    with suppress(ValueError):
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    if not isinstance(arguments, dict):
        raise BadRow("the `arguments` of a tool call are not a JSON object")
    return arguments


def result_text(template: str, content: str) -> str:
    text = last_turn(render(template, [QUESTION, {"role": "tool", "content": content}]), "user")
    if content.strip() not in text or not text:
        raise BadRow(
            "the chat template of --model has no place for a tool's result; copy the release's"
        )
    return text


def system_with_tools(template: str, system: str, tools: str, thinking: bool) -> str:
    """The system turn that tells the model of its tools."""
    listed = json.loads(tools)
    chat = [{"role": "system", "content": system}, QUESTION] if system else [QUESTION]
    text = render(template, chat, tools=listed, enable_thinking=thinking)
    text = text.partition("system\n")[2].rpartition("<|im_end|>\n<|im_start|>user")[0]
    if text.strip() == system.strip():
        raise BadRow("the chat template of --model has no place for `tools`; copy the release's")
    return text
