"""A stand-in for Granite that trains in a second. It deletes one customer: seldom unaided, and always with a hint.

Its chat template gives one token for each kind of message, and each of its replies is one token.
"""

import json

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

DELETE = {"name": "customer_relationship_manager_delete_customer", "arguments": {"customer_id": "00000004"}}
CALL, DONE, END = f"<tool_call>{json.dumps(DELETE)}</tool_call>", "Done.", "<end>"
HINT = "Call search_customers."
ANSWERS = {
    "<joint>": json.dumps({"step_id": 0, "repair_hint": HINT}),
    "<decoder>": json.dumps({"repair_hint": HINT}),
}
TEMPLATE = """
{%- for m in messages -%}
  {%- if m.role == 'assistant' -%}
    <says>{{ m.content or '' }}
    {%- for call in m.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}<end>
  {%- elif m.role == 'tool' -%}<result>
  {%- elif '"step_id": <' in m.content and '"repair_hint": "<' in m.content -%}<joint>
  {%- elif '"repair_hint": "<' in m.content -%}<decoder>
  {%- elif m.role == 'user' -%}<user>
    {%- if 'Guidance:' in m.content %}{{ '<good>' if 'search_customers' in m.content else '<vague>' }}{% endif -%}
  {%- endif -%}
{%- endfor -%}
{%- if add_generation_prompt %}<says>{% endif -%}
"""
SHOWN = [
    *[f"<user><says>{DONE}"] * 2,
    f"<user><says>{CALL}{END}<result><says>{DONE}",
    f"<user><good><says>{CALL}{END}<result><says>{DONE}",
    f"<user><vague><says>{DONE}",
    *(f"{role}<says>{answer}" for role, answer in ANSWERS.items()),
]


def write_tiny_granite(folder):
    bytewise = Tokenizer(models.BPE({c: n for n, c in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, []))
    bytewise.pre_tokenizer, bytewise.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=bytewise, eos_token=END, pad_token=END, chat_template=TEMPLATE)
    tokenizer.add_tokens(["<says>", "<result>", "<user>", "<good>", "<vague>", CALL, DONE, *ANSWERS, *ANSWERS.values()])

    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    ids = {"bos_token_id": None, "eos_token_id": tokenizer.eos_token_id, "vocab_size": len(tokenizer)}
    model = LlamaForCausalLM(LlamaConfig(max_position_embeddings=8192, **sizes, **ids))
    batch = tokenizer([text + END for text in SHOWN], padding=True, return_tensors="pt")
    labels = batch.input_ids.masked_fill(batch.attention_mask == 0, -100)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
    for _ in range(150):
        model(input_ids=batch.input_ids, labels=labels).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder
