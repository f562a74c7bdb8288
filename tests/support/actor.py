"""A puppet whose replies take many tokens each, under any chat template.

Each token has a random code as its row of the head, and its successor's code as its embedding. So each piece of a reply
must be a text of its own.
"""

import numpy as np

from support.puppet import write_tokenizer, write_weights

WIDTH = 128


def write_actor(folder, template, replies, special=(), piece_length=12):
    """The template ends the prompt with <cue N>, and the model says `replies[N]`."""
    folder.mkdir(parents=True)
    taken, chains = set(), []
    for reply in replies:
        chains.append([])
        while reply:
            # What is left may be no longer than a piece that an earlier reply has, and is then shared with it.
            length = next((n for n in range(piece_length, len(reply)) if reply[:n] not in taken), len(reply))
            chains[-1].append(reply[:length])
            taken.add(reply[:length])
            reply = reply[length:]
    cues = [f"<cue {number}>" for number in range(len(replies))]
    tokenizer = write_tokenizer(folder, [*cues, *special], sorted(taken - set(special)))
    (folder / "chat_template.jinja").write_text(template)

    following = {}
    for cue, chain in zip(cues, chains, strict=True):
        for piece, successor in zip([cue, *chain], [*chain, "<end>"], strict=True):
            assert following.setdefault(piece, successor) == successor, f"{piece!r} ends one reply and is in another"
    codes = np.random.default_rng(0).choice([-1.0, 1.0], (tokenizer.get_vocab_size(), WIDTH))
    end = tokenizer.token_to_id("<end>")
    embedding = np.tile(codes[end], (len(codes), 1))
    for piece, successor in following.items():
        embedding[tokenizer.token_to_id(piece)] = codes[tokenizer.token_to_id(successor)]
    return write_weights(folder, embedding, codes, end)
