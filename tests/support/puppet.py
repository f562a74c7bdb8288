"""Writes a checkpoint that says what a test tells it to. The tiny models cannot be made to call gesso's own tools, or
to write markup.

It is a real Llama whose layer adds nothing, so the next token depends on the last alone. Each scripted reply is one
token, and the template ends the prompt with the token that leads to it.
"""

import json
from itertools import chain, pairwise

import numpy as np
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

from support.tensors import Tensor, write_tensors

WIDTH = 320
AFTER_TOOLS = "The tool has answered."
UNSCRIPTED = "I have no line for that."
ENDLESS = "Go on for ever."

TEMPLATE = """{% if tools %}<tool_call> {% endif %}
{%- for tool in tools or [] %}{{ tool.function.name }} {% endfor %}
{%- for message in messages %}{{ message.role }}: {{ message.content }}\n{% endfor %}
{%- set last = messages[-1] %}
{%- if last.role == "tool" %}<cue 0>{% else %}<cue {{ CUES.get(last.content, 1) }}>{% endif %}"""


def call(name, /, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


def write_tokenizer(folder, special, plain):
    """Bytes, <end>, and these tokens."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: number for number, letter in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<end>", *special])
    tokenizer.add_tokens([AddedToken(text, normalized=False) for text in plain])
    tokenizer.save(str(folder / "tokenizer.json"))
    return tokenizer


def write_weights(folder, embedding, head, end):
    width = head.shape[1]
    layer = {f"self_attn.{name}_proj": np.zeros((64, width)) for name in "qkv"}
    layer |= {f"mlp.{name}_proj": np.zeros((64, width)) for name in ["gate", "up"]}
    layer |= dict.fromkeys(["self_attn.o_proj", "mlp.down_proj"], np.zeros((width, 64)))
    layer |= dict.fromkeys(["input_layernorm", "post_attention_layernorm"], np.ones(width))
    weights = {f"model.layers.0.{name}": values for name, values in layer.items()}
    weights |= {"model.embed_tokens": embedding, "model.norm": np.ones(width), "lm_head": head}
    write_tensors(
        folder / "model.safetensors",
        {f"{name}.weight": Tensor("F32", list(w.shape), w.astype("<f4").tobytes()) for name, w in weights.items()},
    )
    config = {"model_type": "llama", "num_hidden_layers": 1, "max_position_embeddings": 1 << 17, "eos_token_id": end}
    config |= {"vocab_size": len(head), "hidden_size": width, "intermediate_size": 64, "head_dim": 64}
    config |= {"num_attention_heads": 1, "num_key_value_heads": 1, "tie_word_embeddings": False}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def write_puppet(folder, script):
    """`script` maps what the user says to the reply, or to a list of its tokens, which must all differ."""
    folder.mkdir(parents=True)
    replies = [AFTER_TOOLS, UNSCRIPTED, "and on ", *script.values()]
    replies = [[reply] if isinstance(reply, str) else reply for reply in replies]
    cues = {text: number for number, text in enumerate([ENDLESS, *script], 2)}

    tokenizer = write_tokenizer(folder, [f"<cue {number}>" for number in range(len(replies))], list(chain(*replies)))
    (folder / "chat_template.jinja").write_text(TEMPLATE.replace("CUES", json.dumps(cues)))

    end = tokenizer.token_to_id("<end>")
    head = np.zeros((WIDTH, WIDTH))
    for number, reply in enumerate(replies):
        tokens = [tokenizer.token_to_id(text) for text in [f"<cue {number}>", *reply]]
        for token, following in pairwise([*tokens, tokens[-1] if number == cues[ENDLESS] else end]):
            head[following, token] = 10
    return write_weights(folder, np.eye(WIDTH), head, end)
