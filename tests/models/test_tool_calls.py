"""Tools, calls and results give the ids of the checkpoint's own template."""

import json

import pytest
from harness import QWEN_3, QWEN_3_5, needs_release, write_lines
from test_qwen3vl import RELEASE, changed_copy, supervised_text

TOOLS = [{"type": "function", "function": {"name": "tap", "parameters": {"type": "object"}}}]
TEMPLATE = r"""{% if tools %}{{ '<|im_start|>system\n' }}
{%- if messages[0].role == 'system' %}{{ messages[0].content ~ '\n' }}{% endif %}
{{- 'Use ' ~ tools | tojson ~ '<|im_end|>\n' }}{% endif %}
{%- for m in messages if not (tools and m.role == 'system') %}
{%- if m.role != 'tool' %}{{ '<|im_start|>' ~ m.role ~ '\n' ~ m.content }}
{%- for call in m.tool_calls %}{{ '\n' if m.content or not loop.first }}
{{- '<call>' ~ call.function | tojson ~ '</call>' }}{% endfor %}
{%- else %}{{ '\n' if loop.previtem.role == 'tool' else '<|im_start|>user\n' }}
{{- '<result>' ~ m.content ~ '</result>' }}{% endif %}
{%- if m.role != 'tool' or loop.last or loop.nextitem.role != 'tool' %}
{{- '<|im_end|>\n' }}{% endif %}
{%- endfor %}"""


def call(**arguments):
    return {"type": "function", "function": {"name": "tap", "arguments": arguments}}


MESSAGES = [
    {"role": "system", "content": "Be quick."},
    {"role": "user", "content": "Open it."},
    {"role": "assistant", "content": "", "tool_calls": [call(x=1, at="é"), call(x=[2.5])]},
    {"role": "tool", "content": "FIRST RESULT"},
    {"role": "tool", "content": "SECOND RESULT"},
    {"role": "assistant", "content": "Once more.", "tool_calls": [call(x=3)]},
    {"role": "tool", "content": "THIRD RESULT"},
    {"role": "assistant", "content": "Done."},
    {"role": "user", "content": "Close it."},
    {"role": "assistant", "content": "", "tool_calls": [call(x=4)]},
]


def assert_follows(qwen, template, tmp_path):
    prompter = qwen.prompter("--model", changed_copy(qwen, tmp_path, template))
    for messages in (MESSAGES, MESSAGES[1:], MESSAGES[:8], MESSAGES[:3]):
        data = write_lines(tmp_path / "a.jsonl", [{"messages": messages, "tools": TOOLS}])
        (row,) = qwen.rows(prompter, data)
        how = {"tools": TOOLS, "enable_thinking": False, "return_dict": False}
        wanted = prompter.tokenizer.apply_chat_template(messages, **how)
        assert row.ids == wanted

        learnt = supervised_text(prompter, row)
        calls = sum(len(message.get("tool_calls", ())) for message in messages)
        assert learnt.count("tap") == calls and "RESULT" not in learnt


def test_calls_follow_the_template_and_are_supervised_and_results_are_not(tmp_path):
    assert_follows(QWEN_3, TEMPLATE, tmp_path)


@needs_release
@pytest.mark.parametrize("name", ["Qwen3-VL", "3.5-2B-and-below", "3.5-4B-and-up", "3.6", "3.8"])
def test_calls_follow_the_released_templates(name, tmp_path):
    if name == "Qwen3-VL":
        template = json.loads((RELEASE / "release/chat_template.json").read_text())["chat_template"]
    else:
        template = (RELEASE / f"qwen3_5/release/templates/{name}.jinja").read_text()
    assert_follows(QWEN_3 if name == "Qwen3-VL" else QWEN_3_5, template, tmp_path)


def test_a_result_may_be_a_screenshot_and_arguments_a_string(captions, tmp_path):
    prompter = QWEN_3.prompter("--model", changed_copy(QWEN_3, tmp_path, TEMPLATE))
    calling = {"role": "assistant", "content": None, "tool_calls": [call()]}
    calling["tool_calls"][0]["function"]["arguments"] = '{"x": 1}'
    result = {"role": "tool", "tool_call_id": "1", "content": [{"type": "image", "image": "0.png"}]}
    messages = [MESSAGES[1], calling, result, MESSAGES[7]]
    (row,) = QWEN_3.rows(prompter, write_lines(captions, [{"messages": messages, "tools": TOOLS}]))
    text = prompter.decode([i for i in row.ids if i >= 0])
    assert "<result><|vision_start|><|vision_end|></result>" in text
    assert '"arguments": {"x": 1}' in supervised_text(prompter, row)
