"""Reasoning and tool calls in ChatML. Templates differ, so each one is probed by rendering it."""

import json
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import jinja2
from transformers.utils.chat_template_utils import render_jinja_template

from vltune.data.samples import NO_PLACE_FOR_REASONING, Sample, Turn
from vltune.errors import BadRow, fail


def render(template: str, chat: list[dict[str, Any]], **kwargs: Any) -> str:
    try:
        (text,), _ = render_jinja_template([chat], chat_template=template, **kwargs)
    except (jinja2.TemplateError, TypeError) as error:
        fail(f"the chat template of --model fails ({error}); copy it from the original model")
    return text


# ---------------------------------------------------------------------------------------- reasoning


class TemplateTraits(NamedTuple):
    """How chat templates differ, with the Qwens as examples."""

    can_think: bool  # the last answer starts with a think block, which may be empty
    must_think: bool  # thinking cannot be turned off, as in Qwen3-VL's Thinking checkpoints
    keeps_thoughts: bool  # earlier answers keep their think blocks, as in Qwen3.8
    trims_space: bool  # answers and the system prompt are stripped, as in Qwen3.5 and later
    effort: str  # the text that starts the system prompt when thinking is on, as in Qwen3.8


def probe_template(template: str) -> TemplateTraits:
    """Find a template's traits by rendering a small chat."""
    chat = [
        {"role": "system", "content": " SYSTEM "},
        {"role": "user", "content": "?"},
        {"role": "assistant", "content": "!", "reasoning_content": "FIRST THOUGHT"},
        {"role": "user", "content": "?"},
        {"role": "assistant", "content": "!", "reasoning_content": "LAST THOUGHT"},
    ]
    rendered = render(template, chat, enable_thinking=True)
    prompt = render(template, chat[:-1], enable_thinking=False, add_generation_prompt=True)

    must_think = prompt.endswith("<think>\n")
    return TemplateTraits(
        can_think="LAST THOUGHT" in rendered or must_think,
        must_think=must_think,
        keeps_thoughts="FIRST THOUGHT" in rendered,
        trims_space=" SYSTEM " not in rendered,
        effort=rendered.partition("SYSTEM")[0].partition("system\n")[2].strip(),
    )


def split_thought(text: str) -> tuple[str, str]:
    """Split a text into the content of its think block and the answer after it."""
    if "</think>" not in text:
        return "", text
    thought = text.partition("</think>")[0].rpartition("<think>")[2]
    return thought.strip("\n"), text.rpartition("</think>")[2].lstrip("\n")


def with_thoughts_apart(sample: Sample) -> Sample:
    """Move think blocks from the answers to `thoughts`, so that reasoning is not scored."""
    turns = list(sample.turns)
    thoughts = list(sample.thoughts or [""] * len(turns))
    for i, turn in enumerate(turns):
        if turn.role == "assistant" and not thoughts[i]:
            thoughts[i], content = split_thought(turn.content)
            turns[i] = turn._replace(content=content)
    return replace(sample, turns=tuple(turns), thoughts=tuple(thoughts))


def require_place_for_thoughts(sample: Sample, traits: TemplateTraits) -> None:
    """Reject a sample if the template would drop part of it."""
    if any(sample.thoughts) and not traits.can_think:
        raise BadRow(NO_PLACE_FOR_REASONING)

    # The template keeps only the first think block, and only the text after the last one.
    for role, content, _ in sample.turns if traits.can_think else ():
        if role == "assistant" and "</think>" in content:
            opening = content.partition("</think>")[0].rpartition("<think>")[0]
            if opening.strip() or content.count("</think>") > 1:
                raise BadRow(
                    "an answer has text before or between think blocks; put one block first"
                )


def reasons(sample: Sample) -> bool:
    """Whether a sample's last answer comes with reasoning."""
    inline = split_thought(sample.turns[-1].content)[0]
    return bool("".join([inline, *sample.thoughts[-1:]]).strip())


# -------------------------------------------------------------------------------------------- tools

QUESTION = {"role": "user", "content": "?"}


def with_tools_written(sample: Sample, template: str) -> Sample:
    """Render tool calls into the answers' text, and merge consecutive tool results into a turn."""
    if not sample.calls:
        return sample
    turns: list[Turn] = []
    thoughts = []
    for index, turn in enumerate(sample.turns):
        content = turn.content
        if sample.calls[index]:
            content = answer_with_calls(template, content, json.loads(sample.calls[index]))
        if turn.role == "tool":
            content = result_text(template, content)
        if turn.role == "tool" and turns[-1].role == "tool":
            turns[-1] = Turn("tool", f"{turns[-1].content}\n{content}")
            continue
        turns.append(turn._replace(content=content))
        thoughts.append(sample.thoughts[index] if sample.thoughts else "")
    return replace(sample, turns=tuple(turns), thoughts=tuple(thoughts), calls=())


def last_turn(text: str, role: str) -> str:
    return text.partition(f"?<|im_end|>\n<|im_start|>{role}\n")[2].rpartition("<|im_end|>")[0]


def answer_with_calls(template: str, content: str, calls: list[dict[str, Any]]) -> str:
    # OpenAI's format has the arguments as a JSON string. Some templates need them as an object.
    if "arguments is string" not in template:
        calls = [call | {"arguments": as_object(call["arguments"])} for call in calls]
    answer: dict[str, Any] = {"role": "assistant", "content": content, "reasoning_content": ""}
    answer["tool_calls"] = [{"type": "function", "function": call} for call in calls]
    text = last_turn(render(template, [QUESTION, answer]), "assistant")
    if not all(call["name"] in text for call in calls):
        raise BadRow("the chat template of --model drops `tool_calls`; copy the original model's")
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
        raise BadRow("the chat template of --model drops tool results; copy the original model's")
    return text


def system_with_tools(template: str, system: str, tools: str, thinking: bool) -> str:
    """Render the system turn that lists the available tools."""
    schemas = json.loads(tools)
    chat = [{"role": "system", "content": system}, QUESTION] if system else [QUESTION]
    text = render(template, chat, tools=schemas, enable_thinking=thinking)
    text = text.partition("system\n")[2].rpartition("<|im_end|>\n<|im_start|>user")[0]
    if text.strip() == system.strip():
        raise BadRow("the chat template of --model drops `tools`; copy the original model's")
    return text
